//! A connection's socket, which can be made to end with a TCP reset unless it is shut down properly.
//!
//! HTTP/1.0, which nginx speaks to its upstreams by default, has no chunks: a streamed body ends when
//! the connection does. Only a reset can then tell the peer that the body was cut.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// Clones share the socket, so a request can reach it underneath HTTP and TLS.
#[derive(Clone)]
pub(super) struct Socket(Arc<Mutex<TcpStream>>);

impl Socket {
    pub(super) fn new(stream: TcpStream) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    /// The kernel sends the reset, so it comes even if this process is killed.
    pub(super) fn reset_unless_shut_down(&self) -> Result<()> {
        self.0.lock().set_zero_linger()
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write(cx, bytes)
    }

    fn poll_write_vectored(self: Pin<&mut Self>, cx: &mut Context, parts: &[IoSlice]) -> Poll<Result<usize>> {
        Pin::new(&mut *self.0.lock()).poll_write_vectored(cx, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.lock().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut *self.0.lock()).poll_flush(cx)
    }

    /// Hyper shuts a connection down only after a whole body. A reset would now discard its unsent end.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        let mut stream = self.0.lock();
        #[expect(deprecated, reason = "only a linger time above zero blocks")]
        stream.set_linger(None)?;
        Pin::new(&mut *stream).poll_shutdown(cx)
    }
}
