//! Every RPC and route, with no token, a wrong one, one that lacks the right, and another framework's.

use std::collections::BTreeSet;
use std::time::Duration;

use Expect::*;
use bytes::Bytes;
use http_body_util::BodyExt;
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MethodDescriptor};
use serde_json::{Value, json};
use sidelight_proto::ingest::v1::*;
use sidelight_proto::time::now_ms;
use tokio::time::timeout;
use tonic::Code;
use tower::ServiceExt;

use super::TokenFile;
use crate::model::Right;
use crate::testing::*;

/// Every name and byte of the framework that the limited tokens must not see has this in it.
const MARK: &str = "theirs";
/// How long a stream that stays open is listened to for what must not come.
const LISTEN: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
enum Expect {
    Open,
    AnyToken,
    Push,
    /// With the right, the answer holds this text, unless the token is another framework's.
    Narrowed(Right, &'static str),
    WholeCluster,
}

/// Each path with a request: JSON for an RPC or a POST, and a query for a GET.
fn cases() -> Vec<(&'static str, Value, Expect)> {
    let (usage, output) = (Narrowed(Right::Usage, MARK), Narrowed(Right::Output, MARK));
    let (grouped, job) = (json!({"group_by": ["framework"]}), json!({"selector": {"task": ["job"]}}));
    let (forecast, forecasted) =
        (json!({"selector": {"task": ["job"]}}), Narrowed(Right::Usage, "too short"));
    let (files, slow) = (Narrowed(Right::Files, "host-s0"), Narrowed(Right::Usage, "shows"));
    vec![
        ("/", json!(""), Open),
        ("/ui/main.js", json!(""), Open),
        ("/healthz", json!(""), Open),
        ("/readyz", json!(""), Open),
        ("/grpc.health.v1.Health/Check", json!({}), Open),
        ("/grpc.health.v1.Health/Watch", json!({}), AnyToken),
        ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", json!({"list_services": ""}), AnyToken),
        (
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            json!({"list_services": ""}),
            AnyToken,
        ),
        ("/sidelight.ingest.v1.IngestService/PushUsage", json!({}), Push),
        ("/sidelight.ingest.v1.IngestService/PushOutput", json!({}), Push),
        ("/sidelight.ingest.v1.IngestService/ReportTrouble", json!({}), Push),
        ("/sidelight.v1.UsageService/GetUsage", grouped.clone(), usage),
        ("/sidelight.v1.UsageService/WatchUsage", grouped.clone(), usage),
        ("/sidelight.v1.UsageService/ListRuns", json!({}), usage),
        ("/sidelight.v1.UsageService/GetCosts", grouped.clone(), usage),
        ("/sidelight.v1.TaskService/GetBottlenecks", job.clone(), slow),
        ("/sidelight.v1.UsageService/GetHistory", grouped, usage),
        ("/sidelight.v1.UsageService/GetCluster", json!({}), WholeCluster),
        ("/sidelight.v1.UsageService/Diagnose", json!({}), WholeCluster),
        ("/sidelight.v1.PlanningService/Forecast", forecast.clone(), forecasted),
        ("/sidelight.v1.PlanningService/Advise", json!({}), usage),
        ("/sidelight.v1.OutputService/ReadOutput", job.clone(), output),
        ("/sidelight.v1.OutputService/SubscribeOutput", json!({"since": "2000-01-01T00:00:00Z"}), output),
        ("/sidelight.v1.OutputService/SearchOutput", json!({"pattern": "."}), output),
        ("/v1/output/search", json!("?pattern=."), output),
        ("/sidelight.v1.OutputService/ListFiles", job, files),
        (
            "/sidelight.v1.TaskService/GetResult",
            json!({"selector": {"task": ["job"]}, "wait_seconds": 0}),
            output,
        ),
        ("/sidelight.v1.TaskService/WatchRuns", json!({"since": "2000-01-01T00:00:00Z"}), usage),
        ("/v1/result", json!("?task=job&wait=0"), output),
        ("/v1/runs/events", json!("?since=1h"), usage),
        ("/v1/usage", json!("?group_by=framework"), usage),
        ("/v1/usage", json!("?group_by=app,framework&since=10m"), usage),
        ("/v1/usage/events", json!("?group_by=role"), usage),
        ("/v1/runs", json!("?task=j&match_prefixes"), usage),
        ("/v1/costs", json!("?group_by=framework"), usage),
        ("/v1/bottlenecks", json!("?task=job"), slow),
        ("/v1/history", json!("?group_by=framework"), usage),
        ("/v1/cluster", json!(""), WholeCluster),
        ("/v1/diagnosis", json!(""), WholeCluster),
        ("/metrics", json!(""), WholeCluster),
        ("/v1/forecast", forecast, forecasted),
        ("/v1/advice", json!(""), usage),
        ("/v1/output", json!("?task=job"), output),
        ("/v1/output", json!("?task=job&file=secret.log"), Narrowed(Right::Files, MARK)),
        ("/v1/output/read", json!("?task=job"), output),
        ("/v1/output/events", json!("?since=1h"), output),
        ("/v1/output/events", json!("?since=1h&file=secret.log"), Narrowed(Right::Files, MARK)),
        ("/v1/files", json!("?task=job"), files),
    ]
}

fn methods() -> Vec<(String, MethodDescriptor)> {
    let mut pool = DescriptorPool::new();
    for descriptors in [
        sidelight_proto::DESCRIPTORS,
        tonic_health::pb::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
        tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
    ] {
        pool.decode_file_descriptor_set(descriptors).unwrap();
    }
    let methods = pool.services().flat_map(|service| service.methods().collect::<Vec<_>>());
    methods
        .map(|method| (format!("/{}/{}", method.parent_service().full_name(), method.name()), method))
        .collect()
}

#[test]
fn the_walk_has_every_rpc_and_route() {
    let routes = crate::api::http::paths().into_iter().map(|path| path.replace("{*file}", "main.js"));
    let served: BTreeSet<_> = methods().into_iter().map(|(path, _)| path).chain(routes).collect();
    assert_eq!(cases().iter().map(|(path, ..)| path.to_string()).collect::<BTreeSet<_>>(), served);
}

#[tokio::test]
#[ignore = "needs several seconds of CPU"]
async fn no_token_gets_more_than_it_allows() {
    let file = TokenFile::new();
    let all = [Right::Push, Right::Usage, Right::Output, Right::Files];
    let only = all.map(|right| file.add(&[right], |_| {}));
    let all_but =
        all.map(|right| file.add(&all.into_iter().filter(|own| *own != right).collect::<Vec<_>>(), |_| {}));
    let limited = |name: &str| {
        [
            file.add(&all[1..], |token| token.framework_ids = vec![format!("id-of-{name}")]),
            file.add(&all[1..], |token| token.principals = vec![format!("principal-of-{name}")]),
            file.add(&all[1..], |token| token.roles = vec![format!("role-of-{name}")]),
        ]
    };
    let (owners, strangers) = (limited(MARK), limited("mine"));
    let server = &filled(&file).await;
    let _reporting = server.sidecar_as(&only[0], UsageHello { interval_ms: 600_000, ..hello("s0") }).await;

    let (only, all_but, owners, strangers) = (&only, &all_but, &owners, &strangers);
    let walk = cases().into_iter().map(|(path, request, expect)| async move {
        let ask = async |token: Option<&String>, until| call(server, path, &request, token, until).await;
        let code = async |token| ask(token, "").await.0;
        let case = format!("{path} {request}");
        let wrong = "sdl_wrong".to_owned();
        for token in [None, Some(&wrong)] {
            assert_eq!(
                code(token).await,
                if expect == Open { Code::Ok } else { Code::Unauthenticated },
                "{case}"
            );
        }
        let right = match expect {
            Open | AnyToken => return assert_eq!(code(Some(&strangers[0])).await, Code::Ok, "{case}"),
            Push => Right::Push,
            Narrowed(right, _) => right,
            WholeCluster => Right::Usage,
        };
        let index = all.iter().position(|own| *own == right).unwrap();
        assert_eq!(code(Some(&all_but[index])).await, Code::PermissionDenied, "{case}");
        let Narrowed(_, text) = expect else {
            assert!(
                ![Code::PermissionDenied, Code::Unauthenticated].contains(&code(Some(&only[index])).await),
                "{case}"
            );
            for token in strangers {
                assert_eq!(code(Some(token)).await, Code::PermissionDenied, "{case}");
            }
            return;
        };
        // Advice is for whole apps, so it is refused to the last of them, whose limit is a role.
        let whole = if path.ends_with("Advise") || path.ends_with("advice") { 2 } else { 3 };
        for token in owners[..whole].iter().chain([&only[index]]) {
            let (_, answer) = ask(Some(token), text).await;
            assert!(answer.contains(text), "{case}: {answer}");
        }
        for token in strangers {
            let (_, answer) = ask(Some(token), "").await;
            assert!(!answer.contains(text) && !answer.contains(MARK), "{case}: {answer}");
        }
    });
    futures_util::future::join_all(walk).await;

    // A framework that takes the other's id as its name gains nothing, and totals give nothing away.
    for query in
        ["/v1/usage?framework=id-of-theirs", "/v1/usage", "/v1/usage?since=10m", "/v1/history", "/v1/runs"]
    {
        let (_, theirs) = call(server, query, &json!(""), Some(&owners[0]), "").await;
        let (_, mine) = call(server, query, &json!(""), Some(&strangers[0]), "").await;
        let memory = (777 * MIB).to_string();
        assert!(
            theirs.contains(&memory) || query.contains("since") || query.contains("history"),
            "{query}: {theirs}"
        );
        assert!(
            !mine.contains("\"allocated\":1") && !mine.contains(&memory) && mine != theirs,
            "{query}: {mine}"
        );
    }
}

/// An aggregator with tokens, and one framework's run and output in it.
async fn filled(file: &TokenFile) -> TestServer {
    let server = TestServer::with(|config| config.output.agent_patience = Duration::from_millis(100)).await;
    let now = now_ms();
    let mut run = command_run("s0", MARK, "job", "theirs-1", now - 120_000);
    run.principal = format!("principal-of-{MARK}");
    let samples = (0..=120).map(|n| sample("theirs-1", now - 120_000 + n * 1000, n as f64, 777)).collect();
    server
        .sidecar_with(UsageHello { interval_ms: 600_000, ..hello("s0") })
        .await
        .send(now, vec![run.clone()], samples)
        .await;

    let store = server.store();
    let (fence, _) = store.start_output(identity("s0")).await.unwrap();
    let opens = ["stdout", "secret.log"].map(|file| OpenStream {
        run: Some(run.clone()),
        file: file.into(),
        old: false,
    });
    let (streams, _) = store.open_streams(fence, opens.into(), Default::default()).await.unwrap();
    for stream in streams {
        use crate::store::output_streams::{Append, AppendKind, OutputCommit};
        let data = Payload {
            bytes: Bytes::from_static(MARK.as_bytes()),
            compressed: false,
            length: MARK.len() as u32,
        };
        let entry = crate::codec::output_entry::Entry::from_body(0, chunk::Body::Data(data)).unwrap();
        let append = |offset, change| Append {
            stream: stream.stream_id as i64,
            offset,
            checkpoint: Bytes::new(),
            change,
        };
        let appends =
            vec![append(0, AppendKind::Entry(entry, None)), append(MARK.len() as u64, AppendKind::End)];
        let cap = server.config().output.run_cap_bytes;
        assert!(
            store
                .commit_output(vec![OutputCommit { fence, appends }.into()], cap)
                .await
                .unwrap()
                .remove(0)
                .unwrap()
                .is_ok()
        );
    }
    server.restart_with(|config| config.access.token_file = Some(file.path())).await
}

/// Makes a call, and gives its code and all that came back. A stream that stays open is read until
/// it holds `until`, and then for a moment.
async fn call(
    server: &TestServer,
    path: &str,
    request: &Value,
    token: Option<&String>,
    until: &str,
) -> (Code, String) {
    let method = methods().into_iter().find(|(known, _)| known == path).map(|(_, method)| method);
    let (uri, content_type, body) = match (&method, request.as_str()) {
        (Some(method), _) => {
            let message = DynamicMessage::deserialize(method.input(), request).unwrap().encode_to_vec();
            let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            (path.to_owned(), "application/grpc", frame)
        }
        (None, Some(query)) => (format!("{path}{query}"), "text/plain", Vec::new()),
        (None, None) => (path.to_owned(), "application/json", request.to_string().into_bytes()),
    };
    let mut builder = http::Request::builder().uri(uri).header("content-type", content_type);
    builder = builder.method(if body.is_empty() { "GET" } else { "POST" });
    if let Some(token) = token {
        builder = builder.header("authorization", format!("Bearer {token}"));
    }
    let request = builder.body(tonic::body::Body::new(http_body_util::Full::new(Bytes::from(body)))).unwrap();
    let (head, mut body) = server.channel().await.oneshot(request).await.unwrap().into_parts();

    let mut answer = format!("{:?}", head.headers);
    loop {
        let max_wait = if answer.contains(until) { LISTEN } else { Duration::from_secs(60) };
        let Ok(Some(Ok(frame))) = timeout(max_wait, body.frame()).await else { break };
        answer +=
            &frame.data_ref().map_or(format!("{frame:?}"), |data| String::from_utf8_lossy(data).into_owned());
        if answer.matches("data: ").count() > 20 {
            break;
        }
    }
    let code = match head.status.as_u16() {
        200 => tonic::Status::from_header_map(&head.headers).map_or(Code::Ok, |status| status.code()),
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        _ => Code::Unknown,
    };
    (code, answer)
}
