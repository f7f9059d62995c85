//! `WatchRuns`: the log of events from a cursor on.

pub(crate) mod settle;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use sidelight_proto::time::to_ms;
use sidelight_proto::v1::{EventType, WatchRunsRequest, WatchRunsResponse};

use super::Queries;
use crate::model::{CallError, Caller, EventFilter, Selection, StoreError, outcome, paging};

const EVENTS_AT_ONCE: usize = 200;
/// While no event matches, the cursor is renewed this often, so that it does not pass retention.
const CURSOR_EVERY: Duration = Duration::from_secs(30);

pub(crate) async fn watch(
    service: Arc<Queries>,
    caller: Caller,
    request: WatchRunsRequest,
) -> Result<BoxStream<'static, Result<WatchRunsResponse, CallError>>, CallError> {
    let (permit, stream_guard) = (service.events.admit(&caller)?, service.peers.stream_guard()?);
    let mut filter = EventFilter {
        selection: Selection::new(request.selector.clone(), &caller, &service.store).await?,
        kinds: parse_kinds(&request.r#type)?,
        causes: outcome::parse_causes(&request.cause)?,
        only_failed: request.failed,
    };
    let mut position = first_position(&service, &request).await?;
    let responses = try_stream! {
        let (_permit, store) = (permit, &service.store);
        let at = |position: i64, event| WatchRunsResponse { cursor: paging::token(&(store.id(), position)), event };
        let mut told_at = None::<Instant>;
        loop {
            filter.selection = filter.selection.renewed(store).await?;
            let page = store.read_events(filter.clone(), position, EVENTS_AT_ONCE).await?;
            if page.follows_gap {
                Err(CallError::out_of_range(
                    "events after this cursor have passed retention; list the runs since then, and watch without it",
                ))?;
            }
            if told_at.is_none_or(|at| at.elapsed() > CURSOR_EVERY) {
                told_at = Some(Instant::now());
                yield at(position, None);
            }
            for event in page.events {
                let quotes_stderr = service.may_quote_stderr(&caller, &event.run);
                told_at = Some(Instant::now());
                yield at(event.sequence, Some(event.to_api(store.id(), quotes_stderr)));
            }
            position = page.position;
            service.events.logged(page.newest);
            let next = service.events.await_after(position);
            service.shutdown.run_until_cancelled(next).await.ok_or(StoreError::Closed)?;
        }
    };
    Ok(stream_guard.hold(responses))
}

async fn first_position(service: &Queries, request: &WatchRunsRequest) -> Result<i64, CallError> {
    let store = &service.store;
    let cursor = paging::parse_token::<(String, i64)>(&request.cursor).map_err(|_| {
        CallError::invalid_argument(
            "the cursor is not one of this call's; pass a response's cursor unchanged",
        )
    })?;
    let newest = store.newest_event().await?;
    match (cursor, request.since) {
        (Some((store_id, position)), _) if store_id == store.id() && position <= newest => Ok(position),
        (Some(_), _) => Err(CallError::out_of_range(
            "the cursor is of another store, or from before this one was restored; watch with `since` instead",
        )),
        (None, Some(since)) => Ok(store.event_position_at(to_ms(since)).await?),
        (None, None) => Ok(newest),
    }
}

fn parse_kinds(numbers: &[i32]) -> Result<Vec<EventType>, CallError> {
    let parse = |number: &i32| {
        EventType::try_from(*number).ok().filter(|kind| *kind != EventType::Unspecified).ok_or_else(|| {
            CallError::invalid_argument(format!("{number} is not a type of event; give one of EventType's"))
        })
    };
    let mut kinds = numbers.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
    kinds.sort();
    kinds.dedup();
    Ok(kinds)
}
