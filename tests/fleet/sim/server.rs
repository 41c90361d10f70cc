//! A real Redis that runs the real script on the virtual clock.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::LazyLock;

use crate::sim::Millis;
use tidegate::fleet::batching::resp::{push_array_head, push_bulk, push_command};
use tidegate::fleet::wire::SCRIPT;

use crate::support::{PATIENCE, Redis};

const END_OF_REPLY: &str = "the end of the reply";

static ON_VIRTUAL_TIME: LazyLock<String> = LazyLock::new(|| {
    assert_eq!(SCRIPT.matches("redis.").count(), 1, "the script has another way to reach Redis");
    assert!(SCRIPT.contains("redis.call") && SCRIPT.contains("call('TIME')"));
    [include_str!("virtual_time.lua"), &SCRIPT.replace("redis.call", "virtual_call")].concat()
});

static HASHES: LazyLock<[String; 2]> = LazyLock::new(|| {
    [&*SCRIPT, &ON_VIRTUAL_TIME].map(|script| sha1_smol::Sha1::from(script).digest().to_string())
});

pub struct Server {
    pub redis: Redis,
    /// Kept open, because a connection for each call would use up the machine's ports.
    connection: TcpStream,
}

#[derive(Debug)]
pub struct StoredKey {
    pub name: String,
    pub value: Vec<u8>,
    pub expires: Millis,
}

impl Server {
    pub fn start() -> Self {
        let redis = Redis::start();
        let connection = TcpStream::connect((Ipv4Addr::LOCALHOST, redis.port)).unwrap();
        connection.set_nodelay(true).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { redis, connection }
    }

    /// Runs a call, and returns the reply and how many counters it named.
    pub fn run(&mut self, mut pipeline: &[u8], now: Millis) -> (Vec<u8>, u64) {
        let mut command = take_command(&mut pipeline);
        assert_eq!(take_command(&mut pipeline), [b"QUIT"]);
        assert!(pipeline.is_empty());
        let (real, swapped) = match command[0] {
            b"EVAL" => (SCRIPT.as_str(), &*ON_VIRTUAL_TIME),
            _ => (&*HASHES[0], &HASHES[1]),
        };
        assert!(command[1] == real.as_bytes(), "the call is not to the script");
        let now = now.to_string();
        command[1] = swapped.as_bytes();
        command.push(now.as_bytes());

        let mut request = Vec::new();
        push_array_head(&mut request, command.len());
        command.iter().for_each(|part| push_bulk(&mut request, part));
        push_command(&mut request, &["ECHO", END_OF_REPLY]);
        self.connection.write_all(&request).unwrap();

        let (mut reply, mut end, mut buffer) = (Vec::new(), Vec::new(), [0; 4_096]);
        push_bulk(&mut end, END_OF_REPLY.as_bytes());
        while !reply.ends_with(&end) {
            let size = self.connection.read(&mut buffer).unwrap();
            assert!(size > 0, "Redis closed the connection");
            reply.extend_from_slice(&buffer[..size]);
        }
        reply.truncate(reply.len() - end.len());
        reply.extend_from_slice(b"+OK\r\n");
        let keys = &command[3..3 + number(command[2])];
        (reply, keys.iter().filter(|key| !is_receipt(key)).count() as u64)
    }

    /// The counters that have not expired, by name.
    pub fn keys(&self, now: Millis) -> Vec<StoredKey> {
        let mut connection = self.redis.connect();
        let expiries: BTreeMap<String, Millis> = self.redis.run("HGETALL expiries");
        let live = expiries
            .into_iter()
            .filter(|(name, expires)| *expires >= now && !is_receipt(name.as_bytes()));
        live.filter_map(|(name, expires)| {
            let value: Option<_> = redis::cmd("GET").arg(&name).query(&mut connection).unwrap();
            Some(StoredKey { name, value: value?, expires })
        })
        .collect()
    }

    /// Writes a key as an earlier release might have left it.
    pub fn put(&self, key: &StoredKey) {
        let mut pipeline = redis::pipe();
        pipeline.set(&key.name, &key.value).hset("expiries", &key.name, key.expires);
        pipeline.exec(&mut self.redis.connect()).unwrap();
    }
}

fn is_receipt(key: &[u8]) -> bool {
    key.windows(9).any(|part| part == b":receipt:")
}

fn take_command<'a>(bytes: &mut &'a [u8]) -> Vec<&'a [u8]> {
    let parts = (0..take_head(bytes, b'*')).map(|_| {
        let size = take_head(bytes, b'$');
        let (part, rest) = bytes.split_at(size);
        *bytes = rest.strip_prefix(b"\r\n").unwrap();
        part
    });
    parts.collect()
}

fn take_head(bytes: &mut &[u8], kind: u8) -> usize {
    assert_eq!(bytes[0], kind);
    let (head, rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\r').unwrap());
    *bytes = &rest[2..];
    number(&head[1..])
}

fn number(digits: &[u8]) -> usize {
    str::from_utf8(digits).unwrap().parse().unwrap()
}
