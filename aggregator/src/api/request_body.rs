//! Reads a user's request within a size and a time, so that a stalled one gives its permit back.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};
use tonic::Status;

use super::protocol::{MAX_REQUEST_BYTES, is_grpc};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const TOTAL_TIMEOUT: Duration = Duration::from_secs(30);
/// What gRPC puts in front of a message.
const GRPC_PREFIX_BYTES: usize = 5;

/// The same request, with all of its body at hand.
pub(crate) async fn read_whole(request: Request) -> Result<Request, Status> {
    let is_grpc = is_grpc(&request);
    let limit = MAX_REQUEST_BYTES + if is_grpc { GRPC_PREFIX_BYTES } else { 0 };
    let (parts, body) = request.into_parts();
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let deadline = Instant::now() + TOTAL_TIMEOUT;
    loop {
        let Ok(next) = timeout_at(deadline.min(Instant::now() + IDLE_TIMEOUT), chunks.next()).await else {
            return Err(Status::invalid_argument(format!(
                "the request's body stopped after {} bytes; send all of it within {TOTAL_TIMEOUT:?}, with no pause \
                 of {IDLE_TIMEOUT:?}",
                bytes.len()
            )));
        };
        let Some(chunk) = next else { return Ok(Request::from_parts(parts, Body::from(bytes))) };
        let chunk = chunk
            .map_err(|error| Status::invalid_argument(format!("cannot read the request's body: {error}")))?;
        if bytes.len() + chunk.len() > limit {
            let message =
                format!("a request's body may be at most {MAX_REQUEST_BYTES} bytes long; send less");
            return Err(if is_grpc {
                Status::out_of_range(message)
            } else {
                Status::invalid_argument(message)
            });
        }
        bytes.extend_from_slice(&chunk);
    }
}
