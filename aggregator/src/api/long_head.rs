//! Says why a request with too long a URL or headers was refused.
//!
//! Hyper answers such a request itself, with no body and no way to give one. So its reply is replaced
//! on the way to the socket.

use std::io::{ErrorKind, IoSlice, Result};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::protocol::MAX_HEADER_BYTES;

/// Hyper's limit, which cannot be changed.
const MAX_URL_BYTES: usize = 65_534;

const STATUS_LINES: [&str; 2] =
    ["HTTP/1.1 414 URI Too Long\r\n", "HTTP/1.1 431 Request Header Fields Too Large\r\n"];

pub(super) struct LongHeadStream<T> {
    stream: T,
    /// A refusal is the first write after a long read, which tells it from a task's output.
    read_since_write: usize,
    /// What remains to be written in place of hyper's reply.
    replacement: Option<Bytes>,
}

impl<T: AsyncWrite + Unpin> LongHeadStream<T> {
    pub(super) fn new(stream: T) -> Self {
        Self { stream, read_since_write: 0, replacement: None }
    }

    /// Writes the replacement if `bytes` is a refusal, and says whether it was.
    fn poll_replace(&mut self, cx: &mut Context, bytes: &[u8]) -> Poll<Result<bool>> {
        if std::mem::take(&mut self.read_since_write) > MAX_URL_BYTES && bytes.ends_with(b"\r\n\r\n") {
            self.replacement =
                STATUS_LINES.into_iter().find(|line| bytes.starts_with(line.as_bytes())).map(refusal);
        }
        let Some(rest) = &mut self.replacement else { return Poll::Ready(Ok(false)) };
        while !rest.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, rest))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => rest.advance(written),
            }
        }
        self.replacement = None;
        Poll::Ready(Ok(true))
    }
}

fn refusal(status_line: &str) -> Bytes {
    let message = format!(
        "a URL may be {MAX_URL_BYTES} bytes long, and {MAX_HEADER_BYTES} with its headers; split the request, or \
         use gRPC, or POST a forecast's values"
    );
    let body = json!({"error": {"code": "INVALID_ARGUMENT", "message": message}}).to_string();
    let headers =
        format!("connection: close\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
    format!("{status_line}{headers}\r\n\r\n{body}").into()
}

impl<T: AsyncRead + Unpin> AsyncRead for LongHeadStream<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.read_since_write += buffer.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for LongHeadStream<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<Result<usize>> {
        let first = parts.first().map_or(&[][..], |part| &part[..]);
        if ready!(self.poll_replace(cx, first))? {
            return Poll::Ready(Ok(first.len()));
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
