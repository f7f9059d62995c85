//! Accepts connections, and drains them at shutdown.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderValue, Version};
use axum::response::Response;
use futures_util::FutureExt;
use hyper::body::{Body, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

use super::long_head::LongHeadStream;
use super::protocol::{MAX_HEADER_BYTES, Peer};
use super::services::Services;
use super::socket::Socket;

const WARN_EVERY: Duration = Duration::from_secs(60);
const MAX_STREAMS_PER_CONNECTION: u32 = 10_000;
/// A peer that answers no ping for the sum of these is gone.
const PING_AFTER: Duration = Duration::from_secs(20);
const PING_TIMEOUT: Duration = Duration::from_secs(20);
const HEADER_TIMEOUT: Duration = Duration::from_secs(30);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 22;
/// How long open calls get to finish at shutdown.
const DRAIN_TIME: Duration = Duration::from_secs(3);

pub(crate) async fn serve(listener: TcpListener, routes: Router, service: Arc<Services>) {
    let shutdown = &service.shutdown;
    let mut warned: Option<Instant> = None;
    let connections = TaskTracker::new();
    let accept = || async { (service.connection_limit.take().await, listener.accept().await) };
    while let Some((permit, accepted)) = shutdown.run_until_cancelled(accept()).await {
        if let Some(short) = service.connection_limit.finding()
            && warned.is_none_or(|at| at.elapsed() > WARN_EVERY)
        {
            tracing::warn!("{} {}", short.problem, short.remedy);
            warned = Some(Instant::now());
        }
        match accepted {
            Ok((socket, from)) => {
                let (routes, service) = (routes.clone(), service.clone());
                connections.spawn(async move {
                    handshake(socket, Peer(from.ip()), routes, service).await;
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection; if files ran out, raise the descriptor limit");
                shutdown.run_until_cancelled(tokio::time::sleep(Duration::from_secs(1))).await;
            }
        }
    }
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn handshake(socket: TcpStream, peer: Peer, routes: Router, service: Arc<Services>) {
    let _ = socket.set_nodelay(true);
    // A peer that says nothing would otherwise keep its permit for ever.
    let mut first = [0];
    let spoken = service.shutdown.run_until_cancelled(timeout(HEADER_TIMEOUT, socket.peek(&mut first))).await;
    if !matches!(spoken, Some(Ok(Ok(1)))) {
        return;
    }
    let socket = Socket::new(socket);
    match service.access.tls() {
        None => serve_http(socket.clone(), socket, peer, routes, &service.shutdown).await,
        Some(_) if first[0] != TLS_HANDSHAKE => drop(timeout(DRAIN_TIME, refuse_plain(socket)).await),
        Some(tls) => {
            // Boxed, so that a plain connection does not carry the size of an encrypted one.
            let handshake = Box::pin(timeout(HEADER_TIMEOUT, tls.accept(socket.clone())));
            match service.shutdown.run_until_cancelled(handshake).await {
                Some(Ok(Ok(stream))) => {
                    Box::pin(serve_http(stream, socket, peer, routes, &service.shutdown)).await
                }
                Some(Ok(Err(error))) => tracing::debug!(%error, peer = %peer.0, "the TLS handshake failed"),
                _ => {}
            }
        }
    }
}

async fn refuse_plain(mut socket: Socket) -> std::io::Result<u64> {
    socket
        .write_all(
            b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nThis port speaks TLS; use https://\n",
        )
        .await?;
    socket.shutdown().await?;
    // Closing with the request unread would reset the connection, and lose the reply.
    tokio::io::copy(&mut socket.take(MAX_HEADER_BYTES.into()), &mut tokio::io::sink()).await
}

/// `stream` is `socket` itself, or TLS over it.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    socket: Socket,
    peer: Peer,
    routes: Router,
    shutdown: &CancellationToken,
) {
    let service = hyper::service::service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer);
        let without_chunks = (request.version() == Version::HTTP_10).then(|| socket.clone());
        routes.clone().oneshot(request).map(move |Ok(response)| guard_stream(response, without_chunks))
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES as usize);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PING_AFTER)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_header_list_size(MAX_HEADER_BYTES)
        .max_concurrent_streams(MAX_STREAMS_PER_CONNECTION);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(LongHeadStream::new(stream)), service));
    if shutdown.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(DRAIN_TIME, connection).await;
    }
}

/// Keeps a proxy from holding a streamed body back, and from taking one that was cut for whole.
fn guard_stream(mut response: Response, without_chunks: Option<Socket>) -> std::io::Result<Response> {
    if response.body().size_hint().exact().is_none() {
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
        without_chunks.as_ref().map(Socket::reset_unless_shut_down).transpose()?;
    }
    Ok(response)
}
