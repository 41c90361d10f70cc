//! Calls to Redis, through an Envoy cluster.

use std::collections::VecDeque;
use std::time::Duration;

use proxy_wasm::hostcalls;
use proxy_wasm::types::MapType;

use super::envoy::Envoy;
use crate::engine::Engine;
use crate::fleet::batching::resp::printable;
use crate::fleet::transport::{CallError, CallId, RedisCall};
use crate::policy::Policy;

/// The engine gives up on a call long before this, unless its own worker is what is slow. Envoy's
/// timeout only frees the connection.
const CALL_TIMEOUT_MARGIN: Duration = Duration::from_secs(20);

/// Far more than are ever in flight. A call that fails at once gets no callback, so old tokens have to be dropped.
const MAX_CALLS: usize = 1_024;

/// What Envoy's own reply says if it made no connection.
const NEVER_CONNECTED: [&str; 3] =
    ["connection failure", "connection timeout", "no healthy upstream"];

pub struct RedisCalls {
    cluster: String,
    timeout: Duration,
    /// Envoy's token for each call, oldest first.
    tokens: VecDeque<(u32, CallId)>,
}

impl RedisCalls {
    pub fn new(policy: &Policy) -> Self {
        let redis = policy.redis.as_ref().map(|redis| (redis.cluster.clone(), redis.timeout));
        let (cluster, timeout) = redis.unwrap_or_default();
        Self {
            cluster,
            timeout: Duration::from_millis(timeout.0) + CALL_TIMEOUT_MARGIN,
            tokens: VecDeque::new(),
        }
    }

    pub fn send(&mut self, call: RedisCall, engine: &mut Engine<Envoy>) {
        // The cluster's TCP upstream sends the body alone.
        let headers = vec![(":method", "POST"), (":path", "/"), (":authority", "redis")];
        match hostcalls::dispatch_http_call(
            &self.cluster,
            headers,
            Some(&call.pipeline),
            Vec::new(),
            self.timeout,
        ) {
            Ok(token) => {
                if self.tokens.len() == MAX_CALLS {
                    self.tokens.pop_front();
                }
                self.tokens.push_back((token, call.id));
            }
            Err(status) => {
                let cause = match status {
                    proxy_wasm::types::Status::BadArgument => "does not exist",
                    _ => {
                        "has no host that Envoy can call: its name does not resolve, it fails its health checks, \
                          or a circuit breaker is open"
                    }
                };
                engine.handle_redis_reply(
                    call.id,
                    Err(CallError::NotSent(&format!("the cluster {:?} {cause}", self.cluster))),
                );
            }
        }
    }

    pub fn on_response(&mut self, token: u32, body: Option<Vec<u8>>, engine: &mut Engine<Envoy>) {
        let index = self.tokens.iter().position(|call| call.0 == token);
        let Some((_, id)) = index.and_then(|index| self.tokens.remove(index)) else { return };
        match body {
            None => {
                let cause = "the connection was closed or reset with no reply, as when a password is \
                    refused or a relay does not pass on a half-close";
                engine.handle_redis_reply(id, Err(CallError::Unanswered(cause)));
            }
            Some(body) if is_from_envoy() => {
                let cause = format!("Envoy cannot reach it ({})", printable(&body));
                let says = |words: &&str| memchr::memmem::find(&body, words.as_bytes()).is_some();
                let error = match NEVER_CONNECTED.iter().any(says) {
                    true => CallError::NotSent(&cause),
                    false => CallError::Unanswered(&cause),
                };
                engine.handle_redis_reply(id, Err(error));
            }
            Some(body) => engine.handle_redis_reply(id, Ok(&body)),
        }
    }
}

/// The TCP upstream calls every reply a 200, so any other status is Envoy's own. The SDK would panic
/// if the call had no response, so ask only when there is a body.
fn is_from_envoy() -> bool {
    let status = hostcalls::get_map_value_bytes(MapType::HttpCallResponseHeaders, ":status");
    status.is_ok_and(|status| status.is_some_and(|status| status != b"200"))
}
