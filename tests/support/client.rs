//! A blocking HTTP/1.1 client that sends exactly the bytes that it is given.

use std::fmt;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use super::PATIENCE;

#[derive(Clone)]
pub struct Request {
    head: Vec<u8>,
    host: String,
    body: Vec<u8>,
}

impl Request {
    pub fn new(method: &str, target: impl AsRef<[u8]>) -> Self {
        let head = [method.as_bytes(), b" ", target.as_ref(), b" HTTP/1.1\r\n"].concat();
        Self { head, host: "test.example".into(), body: Vec::new() }
    }

    pub fn get(target: impl AsRef<[u8]>) -> Self {
        Self::new("GET", target)
    }

    pub fn post(target: impl AsRef<[u8]>) -> Self {
        Self::new("POST", target)
    }

    pub fn method(mut self, method: &str) -> Self {
        let end = self.head.iter().position(|&byte| byte == b' ').unwrap();
        self.head.splice(..end, method.bytes());
        self
    }

    pub fn host(mut self, host: &str) -> Self {
        self.host = host.into();
        self
    }

    /// Adds a line, even if the header is already there.
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.head.extend([name.as_bytes(), b": ", value.as_ref(), b"\r\n"].concat());
        self
    }

    pub fn body(mut self, body: impl Into<Vec<u8>>) -> Self {
        self.body = body.into();
        let length = self.body.len().to_string();
        self.header("content-length", length)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.head[..], b"host: ", self.host.as_bytes(), b"\r\n\r\n", &self.body].concat()
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let bytes = self.to_bytes();
        write!(f, "{}", bytes[..bytes.len().min(300)].escape_ascii())
    }
}

#[derive(Clone)]
pub struct Response {
    pub status: u16,
    /// Names are in lower case.
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Response {
    /// The header's value. Fails if it came more than once.
    #[track_caller]
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut values =
            self.headers.iter().filter(|(other, _)| other == name).map(|(_, value)| value.as_str());
        let first = values.next();
        assert!(values.next().is_none(), "{name} is repeated in {self:?}");
        first
    }

    #[track_caller]
    pub fn number(&self, name: &str) -> u64 {
        let Some(Ok(number)) = self.header(name).map(str::parse) else {
            panic!("no number {name} in {self:?}")
        };
        number
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let Ok(value) = serde_json::from_slice(&self.body) else { panic!("no JSON in {self:?}") };
        value
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?} {:.300}", self.status, self.headers, self.text())
    }
}

/// A connection to a loopback port. Dropping it aborts any request that is waiting on it.
pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(port: u16) -> Self {
        Self::try_open(port)
            .unwrap_or_else(|error| panic!("cannot connect to port {port}: {error}"))
    }

    pub fn try_open(port: u16) -> io::Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    #[track_caller]
    pub fn send(&mut self, request: &Request) -> Response {
        match self.try_send(request) {
            Ok(response) => response,
            Err(error) => panic!("{request:?}: {error}"),
        }
    }

    pub fn try_send(&mut self, request: &Request) -> io::Result<Response> {
        self.write(&request.to_bytes())?;
        self.read()
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    /// Reads one response. Not for the answer to a `HEAD`, whose length promises a body.
    pub fn read(&mut self) -> io::Result<Response> {
        let Message { first_line, headers, body } = Message::read(&mut self.0)?;
        let status = first_line.split(' ').nth(1).and_then(|status| status.parse().ok());
        Ok(Response { status: status.ok_or(ErrorKind::InvalidData)?, headers, body })
    }
}

/// A request or a response.
pub(super) struct Message {
    pub first_line: String,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

impl Message {
    pub fn read(stream: &mut impl BufRead) -> io::Result<Self> {
        let first_line = read_line(stream)?;
        let mut headers = Vec::new();
        while let Some((name, value)) = read_line(stream)?.split_once(':') {
            headers.push((name.to_ascii_lowercase(), value.trim().to_owned()));
        }
        let find =
            |name: &str| headers.iter().find(|(other, _)| other == name).map(|(_, value)| value);
        let mut body = Vec::new();
        if let Some(length) = find("content-length") {
            body.resize(length.parse().map_err(io::Error::other)?, 0);
            stream.read_exact(&mut body)?;
        } else if find("transfer-encoding").is_some() {
            while let size @ 1.. =
                u64::from_str_radix(&read_line(stream)?, 16).map_err(io::Error::other)?
            {
                stream.by_ref().take(size).read_to_end(&mut body)?;
                read_line(stream)?;
            }
            read_line(stream)?;
        }
        Ok(Self { first_line, headers, body })
    }
}

fn read_line(stream: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    if stream.read_until(b'\n', &mut line)? == 0 {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    Ok(String::from_utf8_lossy(line.trim_ascii_end()).into_owned())
}
