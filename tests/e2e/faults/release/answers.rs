//! What an aggregator says of its stored data, in a form that can be kept and compared.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use sidelight_proto::v1::output_service_client::OutputServiceClient;
use sidelight_proto::v1::subscribe_output_response::Event;
use sidelight_proto::v1::{SubscribeOutputRequest, SubscribeOutputResponse};
use sidelight_tests::{http_get, soon};

use crate::faults::client::channel;

pub(super) async fn get_json(url: &str) -> Value {
    let (status, body) = http_get(url).await.unwrap();
    assert_eq!(status, 200, "{url}: {body}");
    serde_json::from_str(&body).unwrap()
}

/// Each run's record and its history in `period`, which is part of a query string, by container id.
pub(super) async fn runs(url: &str, period: &str) -> Value {
    let mut all = serde_json::Map::new();
    for run in get_json(&format!("{url}/v1/runs")).await["runs"].as_array().unwrap() {
        let id = run["container_id"].as_str().unwrap();
        let answers =
            json!({"run": run, "history": history(url, &format!("{period}&step=1s&run={id}")).await});
        all.insert(id.to_owned(), answers);
    }
    all.into()
}

/// The CPU seconds of each step that has any, by its time.
pub(super) async fn history(url: &str, query: &str) -> Value {
    let answer = get_json(&format!("{url}/v1/history?{query}")).await;
    assert!(answer["warnings"].as_array().is_none_or(Vec::is_empty), "{answer}");
    let points = answer["series"][0]["points"].as_array().unwrap().iter();
    let used = points.filter(|point| point["cpu_seconds"].as_f64() > Some(0.0));
    used.map(|point| (point["time"].as_str().unwrap(), point["cpu_seconds"].clone())).collect()
}

/// What a subscriber gets from `cursor`, or else from the start, up to now: each run's `stdout`, and the last cursor.
pub(super) async fn subscription(url: &str, cursor: &str) -> (Value, String) {
    let request = SubscribeOutputRequest {
        cursor: cursor.to_owned(),
        since: cursor.is_empty().then(|| sidelight_proto::time::from_ms(1)),
        file: vec!["stdout".into()],
        catch_up_only: true,
        ..Default::default()
    };
    let mut client = OutputServiceClient::new(channel(url));
    let mut responses = soon(client.subscribe_output(request)).await.unwrap().into_inner();
    let (mut texts, mut last_cursor) = (BTreeMap::<String, String>::new(), String::new());
    while let Some(SubscribeOutputResponse { cursor, source, event, .. }) =
        soon(responses.message()).await.unwrap()
    {
        last_cursor = cursor;
        let Some((source, event)) = source.zip(event) else { continue };
        *texts.entry(source.container_id).or_default() += &match event {
            Event::Data(data) => String::from_utf8(data.data.into()).unwrap(),
            Event::Gap(gap) => panic!("{gap:?}"),
            Event::End(end) => format!("<end at {}, complete: {}>", end.offset, end.complete),
        };
    }
    (json!(texts), last_cursor)
}

/// Objects may have gained members. All else must be equal, but for the one field that goes by the time of asking.
#[track_caller]
pub(super) fn assert_kept(recorded: &Value, today: &Value, path: &str) {
    match (recorded, today) {
        (Value::Object(members), Value::Object(_)) => {
            members
                .iter()
                .filter(|(name, _)| *name != "agent_silent")
                .for_each(|(name, value)| assert_kept(value, &today[name], &format!("{path}.{name}")));
        }
        (Value::Array(items), Value::Array(now)) if items.len() == now.len() => {
            items.iter().zip(now).for_each(|(item, now)| assert_kept(item, now, &format!("{path}[]")));
        }
        _ => assert_eq!(recorded, today, "at {path}"),
    }
}
