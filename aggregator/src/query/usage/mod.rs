//! `GetUsage` and `WatchUsage`.

pub(crate) mod costs;
mod current;
pub(crate) mod page;
mod period;
#[cfg(test)]
mod tests;
mod unreported;

use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use sidelight_proto::time::{from_ms, now_ms, to_ms};
use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse, WatchUsageRequest};
use tokio::time::MissedTickBehavior;

pub(crate) use self::current::current;
use self::current::current_page;
use self::page::{Order, Page, Usage};
use super::Queries;
use crate::model::{
    CallError, Caller, DEFAULT_WINDOW_MS, Grouping, MAX_WINDOW_MS, Selection, StoreError, bounded, paging,
};

/// A day. Longer periods are asked for with `since`.
const MAX_WINDOW_SECONDS: f64 = 86_400.0;
const DEFAULT_PAGE: usize = 1000;
const MAX_PAGE: usize = 5000;

pub(crate) async fn get(
    service: &Arc<Queries>,
    caller: &Caller,
    request: GetUsageRequest,
) -> Result<GetUsageResponse, CallError> {
    let grouping = Grouping::parse(&request.group_by)?;
    let (order, size) =
        (Order::parse(&request.order_by)?, paging::size(request.page_size, DEFAULT_PAGE, MAX_PAGE));
    let page = Page { order, after: paging::parse_token(&request.page_token)?, size: Some(size) };
    let window_ms = request.window_seconds.map_or(Ok(DEFAULT_WINDOW_MS), |seconds| {
        bounded("window_seconds", seconds, 0.1, MAX_WINDOW_SECONDS).map(|seconds| (seconds * 1e3) as i64)
    })?;
    let selection = Selection::new(request.selector, caller, &service.store).await?;
    let now = now_ms();
    let (usage, window_ms, warnings) = match (request.since.map(to_ms), request.until.map(to_ms)) {
        (None, None) if window_ms <= MAX_WINDOW_MS => (
            current_page(service, caller, selection, grouping, window_ms, page.clone()).await?,
            window_ms,
            Vec::new(),
        ),
        (since_ms, until_ms) => {
            period::usage_between(service, selection, grouping, since_ms, until_ms, window_ms).await?
        }
    };
    let Usage { mut rows, row_count, mut next_page, total, coverage } = usage;

    rows.retain(|(group, row)| next_page.is_some() || page.is_after_start(order.rank(row), group));
    rows.sort_unstable_by(|a, b| page::compare((order.rank(&a.1), &a.0), (order.rank(&b.1), &b.0)));
    let fitting = paging::fitting(rows.iter().map(|(_, row)| row), size);
    if fitting < rows.len() {
        rows.truncate(fitting);
        next_page = rows.last().map(|(group, row)| (order.rank(row), group.clone()));
    }
    Ok(GetUsageResponse {
        next_page_token: next_page.as_ref().map(paging::token).unwrap_or_default(),
        rows: rows.into_iter().map(|(_, row)| row).collect(),
        coverage: Some(coverage),
        total: Some(total),
        row_count: row_count as u32,
        time: Some(from_ms(now)),
        window_seconds: window_ms as f64 / 1e3,
        warnings,
    })
}

/// Answers at once and then after every interval. A bad request fails before the stream begins.
pub(crate) async fn watch(
    service: Arc<Queries>,
    caller: Caller,
    request: WatchUsageRequest,
) -> Result<impl Stream<Item = Result<GetUsageResponse, CallError>>, CallError> {
    let WatchUsageRequest { selector, group_by, window_seconds, interval_seconds, page_size, order_by } =
        request;
    let interval =
        Duration::from_secs_f64(bounded("interval_seconds", interval_seconds.unwrap_or(1.0), 0.1, 3600.0)?);
    let request =
        GetUsageRequest { selector, group_by, window_seconds, page_size, order_by, ..Default::default() };
    let first = get(&service, &caller, request.clone()).await?;
    let mut ticks = tokio::time::interval_at(tokio::time::Instant::now() + interval, interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    Ok(async_stream::try_stream! {
        yield first;
        loop {
            service.shutdown.run_until_cancelled(ticks.tick()).await.ok_or(StoreError::Closed)?;
            yield get(&service, &caller, request.clone()).await?;
        }
    })
}
