//! Keeps asking the aggregator for what is on the screen, through any outage.

use std::time::Duration;

use async_stream::{stream, try_stream};
use futures_util::stream::LocalBoxStream;
use futures_util::{Stream, StreamExt};
use sidelight_proto::v1::read_output_response::Event;
use sidelight_proto::v1::{GetUsageRequest, GetUsageResponse, ReadOutputRequest};

use crate::client::Client;
use crate::commands::logs;
use crate::commands::usage::{self, Sort};
use crate::error::{Error, Result};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) enum Query {
    Usage(GetUsageRequest, Sort),
    Output(ReadOutputRequest),
}

pub(super) enum Update {
    Usage(Box<GetUsageResponse>),
    Output(Box<Event>),
    /// The feed keeps trying.
    Error(Error),
}

/// Dropping the stream ends its calls. It ends by itself only with a task's output.
pub(super) fn updates(client: &Client, query: Query, refresh: Duration) -> LocalBoxStream<'_, Update> {
    stream! {
        match query {
            Query::Usage(request, sort) => loop {
                let answer = usage::fetch(client, request.clone(), sort, Some(usage::PAGE_SIZE)).await;
                yield answer.map(Box::new).map_or_else(Update::Error, Update::Usage);
                tokio::time::sleep(refresh).await;
            },
            Query::Output(mut request) => loop {
                for await event in read_output(client, &mut request) {
                    let has_ended = matches!(event, Ok(Event::End(_)));
                    yield event.map(Box::new).map_or_else(Update::Error, Update::Output);
                    if has_ended {
                        return;
                    }
                }
                tokio::time::sleep(RETRY_DELAY).await;
            },
        }
    }
    .boxed_local()
}

/// The events of one call, up to its first error. `request` is kept ready to resume.
fn read_output(client: &Client, request: &mut ReadOutputRequest) -> impl Stream<Item = Result<Event>> {
    try_stream! {
        let mut stream = client.call(client.output().read_output(request.clone())).await?;
        loop {
            let response = crate::client::retry::next(&mut stream).await.map_err(|status| client.error_for(&status))?;
            let Some(event) = response.event else { continue };
            logs::advance(request, &event);
            yield event;
        }
    }
}
