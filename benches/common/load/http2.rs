//! HTTP/2 and unary gRPC, as many streams on one connection.

use std::net::Ipv4Addr;
use std::time::Instant;

use anyhow::{Context, Result};
use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use super::traffic::fill;
use super::{Amount, PATIENCE, Pace, Protocol, Reply, Tally, Traffic};

const EMPTY_GRPC_MESSAGE: &[u8] = &[0; 5];

pub struct Connection {
    runtime: Runtime,
    sender: SendRequest<Bytes>,
    streams: usize,
}

impl Connection {
    pub fn open(port: u16, streams: usize) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let sender = runtime.block_on(async {
            let socket = tokio::net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            socket.set_nodelay(true)?;
            let (sender, connection) = h2::client::handshake(socket).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Self { runtime, sender, streams })
    }

    pub fn run(&mut self, traffic: &mut Traffic, amount: Amount, pace: Pace) -> Result<Tally> {
        self.runtime.block_on(async {
            let mut spinner = JoinSet::new();
            if pace == Pace::Spin {
                spinner.spawn(spin());
            }
            let (mut tally, mut sent, mut in_flight) = (Tally::default(), 0, JoinSet::new());
            let start = Instant::now();
            loop {
                while in_flight.len() < self.streams && amount.wants_more(sent, start) {
                    std::future::poll_fn(|context| self.sender.poll_ready(context)).await?;
                    let (since, response) = (Instant::now(), send(&mut self.sender, traffic)?);
                    in_flight.spawn(async move { (receive(response).await, since.elapsed()) });
                    sent += 1;
                }
                let next = tokio::time::timeout(PATIENCE, in_flight.join_next())
                    .await
                    .context("no answer")?;
                let Some((response, latency)) = next.transpose()? else { break };
                let (reply, bytes) = response?;
                tally.record(reply, bytes, latency);
            }
            tally.elapsed = start.elapsed();
            Ok(tally)
        })
    }
}

/// Keeps the runtime from sleeping.
async fn spin() {
    loop {
        tokio::task::yield_now().await;
    }
}

fn send(sender: &mut SendRequest<Bytes>, traffic: &mut Traffic) -> Result<ResponseFuture> {
    let client = traffic.next_client();
    let filled = |template: &str| {
        let mut text = Vec::new();
        fill(template, client, &mut text);
        text
    };
    let mut request =
        http::Request::builder().uri(filled(&format!("http://shop.example{}", traffic.path)));
    for (name, value) in &traffic.headers {
        request = request.header(*name, filled(value));
    }
    let grpc = traffic.protocol == Protocol::Grpc;
    if grpc {
        request = request
            .method("POST")
            .header("content-type", "application/grpc")
            .header("te", "trailers");
    }
    let (response, mut body) = sender.send_request(request.body(())?, !grpc)?;
    if grpc {
        body.send_data(Bytes::from_static(EMPTY_GRPC_MESSAGE), true)?;
    }
    Ok(response)
}

async fn receive(response: ResponseFuture) -> Result<(Reply, usize)> {
    let (head, mut body) = response.await?.into_parts();
    let mut bytes = 0;
    while let Some(chunk) = body.data().await.transpose()? {
        bytes += chunk.len();
        body.flow_control().release_capacity(chunk.len())?;
    }
    let trailers = if body.is_end_stream() { None } else { body.trailers().await? };
    let status = match trailers
        .as_ref()
        .unwrap_or(&head.headers)
        .get("grpc-status")
        .map(|code| code.to_str())
    {
        None => head.status.as_u16(),
        Some(Ok("0")) => 200,
        Some(Ok("8")) => 429,
        Some(code) => code?.parse()?,
    };
    let limit = head
        .headers
        .get("x-ratelimit-limit")
        .and_then(|value| Reply::parse_limit(value.as_bytes()));
    Ok((Reply { status, limit }, bytes))
}
