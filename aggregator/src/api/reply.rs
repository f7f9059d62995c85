//! Messages and errors as replies over HTTP and gRPC.

use std::convert::Infallible;

use axum::http::{StatusCode, header};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use prost::{Message, Name};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::model::CallError;
use crate::store::offload;

const MAX_INLINE_BYTES: usize = 16 << 10;

pub(crate) type HttpResult = Result<Response, HttpError>;

/// A gRPC status, sent as `{"error": {"code": …, "message": …}}`.
pub(crate) struct HttpError(Status);

impl<E: Into<Status>> From<E> for HttpError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        (translate(self.0.code()).1, json_body(&error_value(&self.0))).into_response()
    }
}

pub(crate) fn json<M: Message + Name>(message: &M) -> HttpResult {
    Ok(json_body(&to_value(message)?))
}

/// A large message takes tens of milliseconds, which would hold up the other calls on its thread.
pub(crate) async fn json_of_any_size<M: Message + Name + 'static>(message: M) -> HttpResult {
    if message.encoded_len() <= MAX_INLINE_BYTES {
        return json(&message);
    }
    offload(move || json(&message)).await.map_err(CallError::from)?
}

/// Server-sent events, each with an optional id. A failure is a last event, of type `error`.
pub(crate) fn events<M: Message + Name>(
    messages: impl Stream<Item = Result<(Option<String>, M), CallError>> + Send + 'static,
) -> Response {
    let events =
        messages.map(|item| {
            let event = item.map_err(Status::from).and_then(|(id, message)| {
                let event = Event::default().data(to_value(&message)?.to_string());
                Ok(id.into_iter().fold(event, Event::id))
            });
            Ok::<_, Infallible>(event.unwrap_or_else(|status| {
                Event::default().event("error").data(error_value(&status).to_string())
            }))
        });
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}

fn to_value<M: Message + Name>(message: &M) -> Result<Value, Status> {
    sidelight_proto::json::to_value(message)
        .map_err(|error| Status::internal(format!("cannot write JSON: {error}")))
}

fn json_body(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], format!("{value}\n")).into_response()
}

fn error_value(status: &Status) -> Value {
    json!({"error": {"code": translate(status.code()).0, "message": status.message()}})
}

fn translate(code: Code) -> (&'static str, StatusCode) {
    match code {
        Code::InvalidArgument => ("INVALID_ARGUMENT", StatusCode::BAD_REQUEST),
        Code::OutOfRange => ("OUT_OF_RANGE", StatusCode::BAD_REQUEST),
        Code::FailedPrecondition => ("FAILED_PRECONDITION", StatusCode::BAD_REQUEST),
        Code::Unauthenticated => ("UNAUTHENTICATED", StatusCode::UNAUTHORIZED),
        Code::PermissionDenied => ("PERMISSION_DENIED", StatusCode::FORBIDDEN),
        Code::NotFound => ("NOT_FOUND", StatusCode::NOT_FOUND),
        Code::Aborted => ("ABORTED", StatusCode::CONFLICT),
        Code::DataLoss => ("DATA_LOSS", StatusCode::CONFLICT),
        Code::ResourceExhausted => ("RESOURCE_EXHAUSTED", StatusCode::TOO_MANY_REQUESTS),
        Code::Unimplemented => ("UNIMPLEMENTED", StatusCode::NOT_IMPLEMENTED),
        Code::Unavailable => ("UNAVAILABLE", StatusCode::SERVICE_UNAVAILABLE),
        Code::DeadlineExceeded => ("DEADLINE_EXCEEDED", StatusCode::GATEWAY_TIMEOUT),
        _ => ("INTERNAL", StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// Every error of the lower layers becomes a gRPC status here.
impl From<CallError> for Status {
    fn from(error: CallError) -> Self {
        Self::new(Code::from(i32::from(error.kind())), error.message())
    }
}

pub(super) fn grpc<T>(outcome: Result<T, CallError>) -> Result<tonic::Response<T>, Status> {
    Ok(tonic::Response::new(outcome?))
}

pub(super) fn grpc_stream<T>(
    items: impl Stream<Item = Result<T, CallError>> + Send + 'static,
) -> Result<tonic::Response<BoxStream<'static, Result<T, Status>>>, Status> {
    grpc(Ok(items.map(|item| Ok(item?)).boxed()))
}
