//! Output over gRPC and HTTP.

use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, header};
use axum::response::IntoResponse;
use futures_util::{StreamExt, TryStreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sidelight_proto::v1::read_output_request::From;
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{EndReason, Gap, ReadOutputRequest, Start, SubscribeOutputRequest};
use tonic::Status;

use super::query::{self, Params};
use super::reply::{self, HttpResult};
use super::services::App;
use crate::model::{CallError, Caller, paging};
use crate::query::output;
use crate::query::output::read::{OpenRead, Opened, Read};

/// Ids can hold any text. With these bytes encoded they are safe in a header, and fit into a URL as they are.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

const SKIP_GAPS: &str =
    "add gaps=skip for the bytes that there are, or see where the gaps are at /v1/output/read";

/// `SubscribeOutput` as server-sent events, whose ids are the cursors.
pub(super) async fn subscribe(
    State(service): App,
    caller: Caller,
    headers: HeaderMap,
    Params(mut request): Params<SubscribeOutputRequest>,
) -> HttpResult {
    // A browser reconnects to the same URL, so the header is the newer of the two.
    request.cursor = last_event_id(&headers).unwrap_or(request.cursor);
    let responses = output::subscribe(service.output.clone(), &caller, request).await?;
    Ok(reply::events(responses.map_ok(|response| (Some(response.cursor.clone()), response))))
}

/// `ReadOutput` as server-sent events, whose ids name the run and the offset to resume at.
pub(super) async fn read(
    State(service): App,
    caller: Caller,
    headers: HeaderMap,
    Params(mut request): Params<ReadOutputRequest>,
) -> HttpResult {
    if let Some(id) = last_event_id(&headers) {
        let position = paging::parse_token::<(String, u64)>(&id).ok().flatten();
        let (run, offset) = position.ok_or_else(|| {
            Status::invalid_argument("Last-Event-ID is not one of this route's; pass an event's id unchanged")
        })?;
        request.selector.get_or_insert_default().run = vec![run];
        (request.from, request.at, request.started_after) = (Some(From::Offset(offset)), None, None);
    }
    let mut run = None;
    Ok(reply::events(Read::new(service.output.clone(), &caller, request).await?.responses().map_ok(
        move |response| {
            let offset = match &response.event {
                Some(Event::Start(start)) => {
                    run = start.source.as_ref().map(|source| source.container_id.clone());
                    start.offset
                }
                Some(Event::Data(data)) => data.offset + data.data.len() as u64,
                Some(Event::Gap(gap)) => gap.offset + gap.length.unwrap_or(1),
                Some(Event::End(end)) => end.offset,
                None => 0,
            };
            (run.as_ref().map(|run| paging::token(&(run, offset))), response)
        },
    )))
}

pub(super) fn last_event_id(headers: &HeaderMap) -> Option<String> {
    let id = headers.get("last-event-id").filter(|id| !id.is_empty())?;
    Some(String::from_utf8_lossy(id.as_bytes()).into_owned())
}

/// The bytes alone. A body that ends properly has no gap in it, unless gaps were to be skipped.
pub(super) async fn raw(State(service): App, caller: Caller, RawQuery(query): RawQuery) -> HttpResult {
    let query = query.unwrap_or_default();
    let skips_gaps = match form_urlencoded::parse(query.as_bytes()).find(|(name, _)| name == "gaps") {
        None => false,
        Some((_, choice)) if choice == "fail" || choice == "skip" => choice == "skip",
        Some((_, choice)) => {
            return Err(Status::invalid_argument(format!("gaps: {choice:?} is not fail or skip")).into());
        }
    };
    let reading = match Read::new(service.output.clone(), &caller, query::parse(&query, &["gaps"])?)
        .await?
        .open()
        .await?
    {
        Opened::Found(reading) => reading,
        Opened::Nothing(end) if end.reason() == EndReason::NeverLaunched => {
            return Ok((plain_bytes(), [("sidelight-final", "true"), ("sidelight-never-launched", "true")])
                .into_response());
        }
        Opened::Nothing(_) => return Err(output::no_run().into()),
    };
    let headers = describe(&reading);
    let OpenRead { start, has_known_gap, mut events, .. } = reading;
    // What is there already can still fail with a status of its own.
    let first = if start.offset < start.size { events.next().await.transpose()? } else { None };
    match &first {
        _ if skips_gaps => {}
        Some(Event::Gap(gap)) => return Err(missing(gap).into()),
        _ if has_known_gap => {
            return Err(Status::data_loss(format!("the output has a gap; {SKIP_GAPS}")).into());
        }
        _ => {}
    }
    let bytes = stream::iter(first.map(Ok)).chain(events).try_filter_map(move |event| async move {
        match event {
            Event::Data(data) => Ok(Some(data.data)),
            Event::Gap(gap) if !skips_gaps => Err(missing(&gap)),
            _ => Ok(None),
        }
    });
    // Yielding first lets the connection send what it holds before the failure cuts it.
    let bytes = bytes.or_else(|error| async {
        tokio::task::yield_now().await;
        Err(error)
    });
    Ok((plain_bytes(), headers, Body::from_stream(bytes)).into_response())
}

fn missing(gap: &Gap) -> CallError {
    let reason = gap.reason().as_str_name();
    CallError::data_loss(format!("the output has a gap at offset {} ({reason}); {SKIP_GAPS}", gap.offset))
}

/// A task's output must never run as a page of the aggregator's, or be kept by a cache.
fn plain_bytes() -> [(header::HeaderName, &'static str); 3] {
    [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_SECURITY_POLICY, "sandbox; default-src 'none'"),
        (header::CACHE_CONTROL, "no-store"),
    ]
}

fn describe(reading: &OpenRead) -> HeaderMap {
    let Start { source, offset, size } = reading.start.clone();
    let source = source.unwrap_or_default();
    let values = [
        ("sidelight-run", source.container_id),
        ("sidelight-framework", source.framework_id),
        ("sidelight-task", source.task_id),
        ("sidelight-agent", source.agent_id),
        ("sidelight-shared", source.shared.to_string()),
        ("sidelight-offset", offset.to_string()),
        ("sidelight-size", size.to_string()),
        ("sidelight-final", reading.is_final.to_string()),
    ];
    let header = |(name, text): (_, String)| {
        Some((
            header::HeaderName::from_static(name),
            utf8_percent_encode(&text, RESERVED).to_string().try_into().ok()?,
        ))
    };
    values.into_iter().filter_map(header).collect()
}
