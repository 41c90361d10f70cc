//! The cheapest servers that will do, each on a thread of its own.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::machine;

pub const CHUNKS: usize = 10_000;
pub const CHUNK: &[u8] = &[b'x'; 64];

/// A gRPC message whose first field is 1: a `RateLimitResponse` that says OK.
const ALWAYS_OK: &[u8] = &[0, 0, 0, 0, 2, 0x08, 1];

/// Stops when it is dropped.
pub struct Server {
    pub port: u16,
    pub thread: u32,
    _stop: oneshot::Sender<()>,
}

impl Server {
    /// Answers 200 over HTTP/1.1: after 300 ms for a path under `/slow`, and otherwise at once.
    pub fn http1() -> Result<Self> {
        Self::start(serve_http1)
    }

    /// Streams `/chunks` over HTTP/2, and answers any other path as a rate-limit service that always says OK.
    pub fn http2() -> Result<Self> {
        Self::start(serve_http2)
    }

    fn start<F: Future<Output = Result<()>> + Send + 'static>(
        serve: fn(TcpStream) -> F,
    ) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let port = listener.local_addr()?.port();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true)?;
                tokio::spawn(serve(socket));
            }
            anyhow::Ok(())
        });
        let (stop, stopped) = oneshot::channel();
        let (tell_thread, thread) = mpsc::channel();
        std::thread::spawn(move || {
            let _ = tell_thread.send(machine::current_thread());
            runtime.block_on(stopped)
        });
        Ok(Self { port, thread: thread.recv()??, _stop: stop })
    }
}

async fn serve_http1(mut socket: TcpStream) -> Result<()> {
    let mut request = Vec::with_capacity(4096);
    while socket.read_buf(&mut request).await? > 0 {
        if request.ends_with(b"\r\n\r\n") {
            if request.starts_with(b"GET /slow") {
                tokio::time::sleep(Duration::from_millis(300)).await;
            }
            request.clear();
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok").await?;
        }
    }
    Ok(())
}

async fn serve_http2(socket: TcpStream) -> Result<()> {
    let mut connection = h2::server::handshake(socket).await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(answer_http2(request, respond));
    }
    Ok(())
}

async fn answer_http2(
    mut request: http::Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
) -> Result<()> {
    while let Some(chunk) = request.body_mut().data().await.transpose()? {
        request.body_mut().flow_control().release_capacity(chunk.len())?;
    }
    if request.uri().path() == "/chunks" {
        // Envoy merges HTTP/1.1 chunks that arrive together, but hands each DATA frame to its filters.
        let mut body = respond.send_response(http::Response::new(()), false)?;
        for sent in 1..=CHUNKS {
            body.send_data(Bytes::from_static(CHUNK), sent == CHUNKS)?;
        }
        return Ok(());
    }
    let head = http::Response::builder().header("content-type", "application/grpc").body(())?;
    let mut body = respond.send_response(head, false)?;
    body.send_data(Bytes::from_static(ALWAYS_OK), false)?;
    let status =
        (http::HeaderName::from_static("grpc-status"), http::HeaderValue::from_static("0"));
    Ok(body.send_trailers([status].into_iter().collect())?)
}
