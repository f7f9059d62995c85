//! The gRPC services, with health and reflection.

use std::sync::Arc;

use axum::Router;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use sidelight_proto::ingest::MAX_MESSAGE_BYTES;
use sidelight_proto::ingest::v1::ingest_service_server::{IngestService, IngestServiceServer};
use sidelight_proto::ingest::v1::{OutputDown, OutputUp, TroubleReceipt, TroubleReport, UsageDown, UsageUp};
use sidelight_proto::v1::output_service_server::{OutputService, OutputServiceServer};
use sidelight_proto::v1::planning_service_server::{self, PlanningService, PlanningServiceServer};
use sidelight_proto::v1::task_service_server::{self, TaskService, TaskServiceServer};
use sidelight_proto::v1::usage_service_server::{self, UsageService, UsageServiceServer};
use sidelight_proto::v1::*;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tonic_health::ServingStatus;

use super::protocol::MAX_REQUEST_BYTES;
use super::reply;
use super::services::Services;
use crate::ingest::Messages;
use crate::model::{CallError, Caller};
use crate::query::output::read::Read;
use crate::query::{bottlenecks, cluster, diagnosis, events, history, output, planning, runs, usage};

/// The services that reflection lists and health reports on. Ingest is not for users.
const PUBLIC_SERVICES: [&str; 4] = [
    task_service_server::SERVICE_NAME,
    planning_service_server::SERVICE_NAME,
    usage_service_server::SERVICE_NAME,
    output_service_server::SERVICE_NAME,
];

pub(super) async fn routes(service: &Arc<Services>) -> Router {
    let (health, health_service) = tonic_health::server::health_reporter();
    for name in PUBLIC_SERVICES {
        health.set_service_status(name, ServingStatus::Serving).await;
    }
    service.tasks.spawn(super::readiness::report_health(service.clone(), health, &PUBLIC_SERVICES));
    let reflection = || {
        let builder = tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(sidelight_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .with_service_name(tonic_health::pb::health_server::SERVICE_NAME);
        PUBLIC_SERVICES.into_iter().fold(builder, |builder, name| builder.with_service_name(name))
    };
    let valid = "the build wrote valid descriptors";
    let api = Arc::new(Api(service.clone()));
    Routes::new(health_service)
        .add_service(reflection().build_v1().expect(valid))
        .add_service(reflection().build_v1alpha().expect(valid))
        .add_service(IngestServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_service(UsageServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(OutputServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(TaskServiceServer::from_arc(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES))
        .add_service(PlanningServiceServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES))
        .prepare()
        .into_axum_router()
}

struct Api(Arc<Services>);

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[tonic::async_trait]
impl UsageService for Api {
    type WatchUsageStream = Replies<GetUsageResponse>;

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Reply<GetUsageResponse> {
        reply::grpc(usage::get(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn watch_usage(&self, request: Request<WatchUsageRequest>) -> Reply<Self::WatchUsageStream> {
        reply::grpc_stream(
            usage::watch(self.0.queries.clone(), Caller::of(&request)?, request.into_inner()).await?,
        )
    }

    async fn get_cluster(&self, request: Request<GetClusterRequest>) -> Reply<GetClusterResponse> {
        reply::grpc(cluster::get(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Reply<ListRunsResponse> {
        reply::grpc(runs::list(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn get_history(&self, request: Request<GetHistoryRequest>) -> Reply<GetHistoryResponse> {
        reply::grpc(history::get(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn get_costs(&self, request: Request<GetCostsRequest>) -> Reply<GetCostsResponse> {
        reply::grpc(usage::costs::get(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn diagnose(&self, request: Request<DiagnoseRequest>) -> Reply<DiagnoseResponse> {
        reply::grpc(diagnosis::diagnose(&self.0.diagnosis, request.into_inner()).await)
    }
}

#[tonic::async_trait]
impl PlanningService for Api {
    async fn forecast(&self, request: Request<ForecastRequest>) -> Reply<ForecastResponse> {
        reply::grpc(planning::forecast(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn advise(&self, request: Request<AdviseRequest>) -> Reply<AdviseResponse> {
        reply::grpc(planning::advise(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }
}

#[tonic::async_trait]
impl OutputService for Api {
    type ReadOutputStream = Replies<ReadOutputResponse>;
    type SubscribeOutputStream = Replies<SubscribeOutputResponse>;

    async fn read_output(&self, request: Request<ReadOutputRequest>) -> Reply<Self::ReadOutputStream> {
        let read = Read::new(self.0.output.clone(), &Caller::of(&request)?, request.into_inner()).await?;
        reply::grpc_stream(read.responses())
    }

    async fn subscribe_output(
        &self,
        request: Request<SubscribeOutputRequest>,
    ) -> Reply<Self::SubscribeOutputStream> {
        reply::grpc_stream(
            output::subscribe(self.0.output.clone(), &Caller::of(&request)?, request.into_inner()).await?,
        )
    }

    async fn search_output(&self, request: Request<SearchOutputRequest>) -> Reply<SearchOutputResponse> {
        reply::grpc(output::search::get(&self.0.output, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn list_files(&self, request: Request<ListFilesRequest>) -> Reply<ListFilesResponse> {
        reply::grpc(output::list_files(&self.0.output, &Caller::of(&request)?, request.into_inner()).await)
    }
}

#[tonic::async_trait]
impl TaskService for Api {
    type WatchRunsStream = Replies<WatchRunsResponse>;

    async fn get_result(&self, request: Request<GetResultRequest>) -> Reply<GetResultResponse> {
        reply::grpc(output::result::get(&self.0.output, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn get_bottlenecks(
        &self,
        request: Request<GetBottlenecksRequest>,
    ) -> Reply<GetBottlenecksResponse> {
        reply::grpc(bottlenecks::get(&self.0.queries, &Caller::of(&request)?, request.into_inner()).await)
    }

    async fn watch_runs(&self, request: Request<WatchRunsRequest>) -> Reply<Self::WatchRunsStream> {
        reply::grpc_stream(
            events::watch(self.0.queries.clone(), Caller::of(&request)?, request.into_inner()).await?,
        )
    }
}

#[tonic::async_trait]
impl IngestService for Api {
    type PushUsageStream = Replies<UsageDown>;
    type PushOutputStream = Replies<OutputDown>;

    async fn push_usage(&self, request: Request<Streaming<UsageUp>>) -> Reply<Self::PushUsageStream> {
        reply::grpc_stream(self.0.ingest.push_usage(Caller::of(&request)?, inbound(request))?)
    }

    async fn push_output(&self, request: Request<Streaming<OutputUp>>) -> Reply<Self::PushOutputStream> {
        reply::grpc_stream(self.0.ingest.push_output(Caller::of(&request)?, inbound(request))?)
    }

    async fn report_trouble(&self, request: Request<TroubleReport>) -> Reply<TroubleReceipt> {
        reply::grpc(self.0.ingest.report_trouble(&Caller::of(&request)?, request.into_inner()))
    }
}

fn inbound<T: 'static>(request: Request<Streaming<T>>) -> Messages<T> {
    request
        .into_inner()
        .map_err(|status| CallError::from_code(status.code().into(), status.message()))
        .boxed()
}
