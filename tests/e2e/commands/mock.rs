//! An aggregator that gives scripted answers, for the cases that a real one rarely shows.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sidelight_proto::v1::{
    output_service_server::{OutputService, OutputServiceServer},
    usage_service_server::{UsageService, UsageServiceServer},
    *,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
};
use tonic::{
    Request, Response, Result, Status,
    transport::{Server, server::TcpIncoming},
};

/// The calls that are still to be answered, and the requests of those that were.
pub(crate) struct Script<Q, A> {
    answers: Mutex<VecDeque<Vec<Result<A>>>>,
    requests: Mutex<Vec<Q>>,
}

impl<Q, A> Default for Script<Q, A> {
    fn default() -> Self {
        Self { answers: Mutex::default(), requests: Mutex::default() }
    }
}

impl<Q: Clone, A: Send + 'static> Script<Q, A> {
    /// Each call gets one list of messages, and then silence.
    pub(crate) fn new(calls: impl Into<VecDeque<Vec<Result<A>>>>) -> Self {
        Self { answers: Mutex::new(calls.into()), requests: Mutex::default() }
    }

    pub(crate) fn requests(&self) -> Vec<Q> {
        self.requests.lock().unwrap().clone()
    }

    fn answer(&self, request: Request<Q>) -> Result<Response<BoxStream<'static, Result<A>>>> {
        self.requests.lock().unwrap().push(request.into_inner());
        let messages =
            self.answers.lock().unwrap().pop_front().ok_or(Status::unavailable("the agent is silent"))?;
        Ok(Response::new(stream::iter(messages).chain(stream::pending()).boxed()))
    }
}

#[derive(Default)]
pub(crate) struct Mock {
    /// Selected by task alone. A listing of them all is served one to a page.
    pub(crate) runs: Vec<Run>,
    /// Its rows are served one to a page.
    pub(crate) usage: GetUsageResponse,
    pub(crate) history: GetHistoryResponse,
    pub(crate) diagnosis: DiagnoseResponse,
    pub(crate) reads: Script<ReadOutputRequest, ReadOutputResponse>,
    pub(crate) subscriptions: Script<SubscribeOutputRequest, SubscribeOutputResponse>,
}

pub(crate) struct MockServer {
    pub(crate) address: String,
    pub(crate) mock: Arc<Mock>,
    cut: Arc<Notify>,
}

impl MockServer {
    /// Closes every connection without a goodbye, as a crash would.
    pub(crate) fn cut_connections(&self) {
        self.cut.notify_waiters();
    }
}

impl Mock {
    pub(crate) async fn serve(self) -> MockServer {
        let (mock, cut) = (Arc::new(self), Arc::new(Notify::new()));
        let [front, back] = [listen().await, listen().await];
        let (address, behind) = (front.local_addr().unwrap().to_string(), back.local_addr().unwrap());
        let server = Server::builder()
            .add_service(tonic_health::server::health_reporter().1)
            .add_service(UsageServiceServer::from_arc(mock.clone()))
            .add_service(OutputServiceServer::from_arc(mock.clone()));
        tokio::spawn(server.serve_with_incoming(TcpIncoming::from(back).with_nodelay(Some(true))));
        let cuts = cut.clone();
        tokio::spawn(async move {
            while let Ok((mut client, _)) = front.accept().await {
                let cut = cuts.clone().notified_owned();
                let mut server = TcpStream::connect(behind).await.unwrap();
                client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                        () = cut => {}
                    }
                });
            }
        });
        MockServer { address, mock, cut }
    }
}

pub(crate) async fn listen() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

pub(crate) fn run_of(task_id: &str) -> Run {
    let tasks = vec![Task { task_id: task_id.to_owned(), ..Default::default() }];
    Run {
        container_id: format!("run-of-{task_id}"),
        framework_id: "fw".to_owned(),
        tasks,
        ..Default::default()
    }
}

fn page<T: Clone>(all: &[T], token: &str) -> (Vec<T>, String) {
    let index = token.parse().unwrap_or(0);
    let next = if index + 1 < all.len() { (index + 1).to_string() } else { String::new() };
    (all.get(index).cloned().into_iter().collect(), next)
}

#[tonic::async_trait]
impl UsageService for Mock {
    type WatchUsageStream = BoxStream<'static, Result<GetUsageResponse>>;

    async fn get_usage(&self, request: Request<GetUsageRequest>) -> Result<Response<GetUsageResponse>> {
        let (rows, next_page_token) = page(&self.usage.rows, &request.get_ref().page_token);
        Ok(Response::new(GetUsageResponse { rows, next_page_token, ..self.usage.clone() }))
    }

    async fn list_runs(&self, request: Request<ListRunsRequest>) -> Result<Response<ListRunsResponse>> {
        let request = request.into_inner();
        let wanted = request.selector.unwrap_or_default().task;
        let fits = |id: &String| {
            wanted.iter().any(|value| id == value || request.match_prefixes && id.starts_with(value))
        };
        let mut runs = self.runs.clone();
        runs.retain(|run| wanted.is_empty() || fits(&run.tasks[0].task_id));
        let (runs, next_page_token) =
            if wanted.is_empty() { page(&runs, &request.page_token) } else { (runs, String::new()) };
        Ok(Response::new(ListRunsResponse { runs, next_page_token, ..Default::default() }))
    }

    async fn get_history(&self, _: Request<GetHistoryRequest>) -> Result<Response<GetHistoryResponse>> {
        Ok(Response::new(self.history.clone()))
    }

    async fn diagnose(&self, _: Request<DiagnoseRequest>) -> Result<Response<DiagnoseResponse>> {
        Ok(Response::new(self.diagnosis.clone()))
    }

    async fn watch_usage(&self, _: Request<WatchUsageRequest>) -> Result<Response<Self::WatchUsageStream>> {
        Err(Status::unimplemented(""))
    }

    async fn get_cluster(&self, _: Request<GetClusterRequest>) -> Result<Response<GetClusterResponse>> {
        Err(Status::unimplemented(""))
    }
}

#[tonic::async_trait]
impl OutputService for Mock {
    type ReadOutputStream = BoxStream<'static, Result<ReadOutputResponse>>;
    type SubscribeOutputStream = BoxStream<'static, Result<SubscribeOutputResponse>>;

    async fn read_output(
        &self,
        request: Request<ReadOutputRequest>,
    ) -> Result<Response<Self::ReadOutputStream>> {
        self.reads.answer(request)
    }

    async fn subscribe_output(
        &self,
        request: Request<SubscribeOutputRequest>,
    ) -> Result<Response<Self::SubscribeOutputStream>> {
        self.subscriptions.answer(request)
    }

    async fn list_files(&self, _: Request<ListFilesRequest>) -> Result<Response<ListFilesResponse>> {
        Err(Status::unimplemented(""))
    }
}
