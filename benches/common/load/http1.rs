//! Keep-alive HTTP/1.1 on raw sockets, with one request in flight on each.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::traffic::fill;
use super::{Amount, PATIENCE, Pace, Reply, Tally, Traffic};

/// The sleep between polls on a schedule, since `poll` counts only whole milliseconds.
const NAP: Duration = Duration::from_micros(30);

pub struct Connections(Vec<Connection>);

struct Connection {
    stream: TcpStream,
    received: Vec<u8>,
    since: Instant,
}

impl Connections {
    pub fn open(port: u16, count: usize) -> Result<Self> {
        let open = |_| {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
            stream.set_nodelay(true)?;
            Ok(Connection { stream, received: Vec::new(), since: Instant::now() })
        };
        (0..count).map(open).collect::<Result<_>>().map(Self)
    }

    pub fn run(&mut self, traffic: &mut Traffic, amount: Amount, pace: Pace) -> Result<Tally> {
        let headers: String =
            traffic.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let template =
            format!("GET {} HTTP/1.1\r\nhost: shop.example\r\n{headers}\r\n", traffic.path);
        // `poll` skips a negative descriptor, which here marks a connection with nothing in flight.
        let mut watched =
            vec![libc::pollfd { fd: -1, events: libc::POLLIN, revents: 0 }; self.0.len()];
        let mut free: Vec<usize> = (0..self.0.len()).collect();
        let mut ready: Vec<usize> = Vec::new();
        let (mut request, mut scratch) = (Vec::new(), vec![0; 65_536]);
        let (mut tally, mut sent) = (Tally::default(), 0);
        let start = Instant::now();
        let mut last_heard = start;

        loop {
            while let Some(&index) = free.last()
                && amount.wants_more(sent, start)
            {
                let now = Instant::now();
                let due = match pace {
                    Pace::PerSecond(rate) => start + Duration::from_secs(sent) / rate,
                    Pace::Spin | Pace::Yield => now,
                };
                if due > now {
                    break;
                }
                request.clear();
                fill(&template, traffic.next_client(), &mut request);
                let connection = &mut self.0[index];
                connection.since = due;
                connection.stream.write_all(&request)?;
                watched[index].fd = connection.stream.as_raw_fd();
                free.pop();
                sent += 1;
            }
            if let Some(index) = ready.pop() {
                let connection = &mut self.0[index];
                let response = connection.read(&mut scratch)?;
                last_heard = Instant::now();
                if let Some((reply, bytes)) = response {
                    tally.record(reply, bytes, last_heard - connection.since);
                    watched[index].fd = -1;
                    free.push(index);
                }
            } else if tally.requests() == sent && !amount.wants_more(sent, start) {
                tally.elapsed = start.elapsed();
                return Ok(tally);
            } else {
                ensure!(last_heard.elapsed() < PATIENCE, "no answer for {PATIENCE:?}");
                poll(&mut watched, pace)?;
                ready.extend((0..watched.len()).filter(|&index| watched[index].revents != 0));
            }
        }
    }
}

fn poll(watched: &mut [libc::pollfd], pace: Pace) -> io::Result<()> {
    let timeout_ms = if pace == Pace::Yield { 100 } else { 0 };
    // SAFETY: the pointer and the length are those of one slice.
    match unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as libc::nfds_t, timeout_ms) } {
        ..0 => return Err(io::Error::last_os_error()),
        0 if matches!(pace, Pace::PerSecond(_)) => std::thread::sleep(NAP),
        _ => {}
    }
    Ok(())
}

impl Connection {
    /// Reads once, and returns the reply and its size if that completes it.
    fn read(&mut self, scratch: &mut [u8]) -> Result<Option<(Reply, usize)>> {
        let count = self.stream.read(scratch)?;
        ensure!(count > 0, "Envoy closed a connection");
        self.received.extend_from_slice(&scratch[..count]);
        let size = self.received.len();
        let reply = parse_complete(&self.received)?;
        if reply.is_some() {
            self.received.clear();
        }
        Ok(reply.map(|reply| (reply, size)))
    }
}

fn parse_complete(received: &[u8]) -> Result<Option<Reply>> {
    let mut headers = [httparse::EMPTY_HEADER; 24];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(head_size) = response.parse(received)? else { return Ok(None) };
    // Envoy writes names in lower case.
    let header = |name| {
        response.headers.iter().find(|header| header.name == name).map(|header| header.value)
    };
    let complete = match header("content-length") {
        Some(length) => received.len() >= head_size + str::from_utf8(length)?.parse::<usize>()?,
        // The backend's chunks are letters only, so this can only be the last chunk.
        None => received.ends_with(b"\r\n0\r\n\r\n"),
    };
    let status = response.code.context("a response has no status")?;
    Ok(complete
        .then(|| Reply { status, limit: header("x-ratelimit-limit").and_then(Reply::parse_limit) }))
}
