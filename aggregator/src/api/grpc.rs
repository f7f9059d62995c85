//! The gRPC services, with health and reflection.

use std::sync::Arc;

use axum::Router;
use futures_util::stream::BoxStream;
use sidelight_proto::ingest::v1::ingest_service_server::IngestServiceServer;
use sidelight_proto::v1::output_service_server::OutputServiceServer;
use sidelight_proto::v1::planning_service_server::{self, PlanningService, PlanningServiceServer};
use sidelight_proto::v1::usage_service_server::{self, UsageService, UsageServiceServer};
use sidelight_proto::v1::*;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::ServingStatus;

use super::ingest::IngestApi;
use super::output::OutputApi;
use super::protocol::MAX_REQUEST_BYTES;
use super::reply;
use super::services::Services;
use crate::model::caller::Caller;
use crate::query::{cluster, diagnosis, history, planning, runs, usage};

/// The services that reflection lists and health reports on. Ingest is not for users.
const PUBLIC_SERVICES: [&str; 3] = [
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
    let ingest = IngestServiceServer::new(IngestApi(service.ingest.clone()))
        .max_decoding_message_size(sidelight_proto::ingest::MAX_MESSAGE_BYTES);
    Routes::new(health_service)
        .add_service(reflection().build_v1().expect(valid))
        .add_service(reflection().build_v1alpha().expect(valid))
        .add_service(ingest)
        .add_service(
            UsageServiceServer::new(Api(service.clone())).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(
            OutputServiceServer::new(OutputApi(service.output.clone()))
                .max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(
            PlanningServiceServer::new(Api(service.clone())).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .prepare()
        .into_axum_router()
}

struct Api(Arc<Services>);

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl UsageService for Api {
    type WatchUsageStream = BoxStream<'static, Result<GetUsageResponse, Status>>;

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
