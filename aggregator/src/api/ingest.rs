//! The gRPC service that sidecars push to.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use sidelight_proto::ingest::v1::ingest_service_server::IngestService;
use sidelight_proto::ingest::v1::{OutputDown, OutputUp, TroubleReceipt, TroubleReport, UsageDown, UsageUp};
use tonic::{Request, Response, Status, Streaming};

use super::reply;
use crate::ingest::{Inbound, Ingest};
use crate::model::caller::Caller;
use crate::model::error::CallError;

pub(super) struct IngestApi(pub(super) Arc<Ingest>);

#[tonic::async_trait]
impl IngestService for IngestApi {
    type PushUsageStream = BoxStream<'static, Result<UsageDown, Status>>;
    type PushOutputStream = BoxStream<'static, Result<OutputDown, Status>>;

    async fn push_usage(
        &self,
        request: Request<Streaming<UsageUp>>,
    ) -> Result<Response<Self::PushUsageStream>, Status> {
        reply::grpc_stream(self.0.push_usage(Caller::of(&request)?, inbound(request))?)
    }

    async fn push_output(
        &self,
        request: Request<Streaming<OutputUp>>,
    ) -> Result<Response<Self::PushOutputStream>, Status> {
        reply::grpc_stream(self.0.push_output(Caller::of(&request)?, inbound(request))?)
    }

    async fn report_trouble(
        &self,
        request: Request<TroubleReport>,
    ) -> Result<Response<TroubleReceipt>, Status> {
        reply::grpc(self.0.report_trouble(&Caller::of(&request)?, request.into_inner()))
    }
}

fn inbound<T: 'static>(request: Request<Streaming<T>>) -> Inbound<T> {
    request
        .into_inner()
        .map_err(|status| CallError::from_code(status.code().into(), status.message()))
        .boxed()
}
