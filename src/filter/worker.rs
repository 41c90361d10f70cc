//! One policy on one of Envoy's workers. It passes Envoy's callbacks to the engine as events, and
//! carries out the engine's actions with host calls.

use std::sync::Arc;
use std::time::Duration;

use proxy_wasm::hostcalls;

use super::envoy::Envoy;
use super::headers::{EnvoyRequest, EnvoyResponse, ReplyHeaders};
use super::loaded::LoadedPolicy;
use super::redis::RedisCalls;
use super::{abi, random, redirect};
use crate::engine::{AccessLogFields, Action, Engine, RequestId, Step, StreamId};
use crate::fleet::batching::BatchingTransport;
use crate::host::Queues;
use crate::mailbox::Mailbox;
use crate::policy::Policy;

pub struct Worker {
    /// The id of the root context.
    root: u32,
    host: Envoy,
    engine: Engine<Envoy>,
    /// Envoy has no call to wake a worker, so the worker sends itself a message.
    waker: Mailbox<Envoy>,
    redis: RedisCalls,
    reply_headers: ReplyHeaders,
    loaded: LoadedPolicy,
}

impl Worker {
    pub fn new(root: u32, policy: Policy, redis_password: Option<&str>) -> Self {
        let host = Envoy::new(&policy);
        let transport =
            BatchingTransport::for_policy(&policy, host.clone(), redis_password, random());
        redirect::declare_note();
        let mut worker = Self {
            root,
            waker: Mailbox::new(host.clone(), random()),
            redis: RedisCalls::new(&policy),
            reply_headers: ReplyHeaders::default(),
            loaded: LoadedPolicy::new(policy.id),
            engine: Engine::new(
                Arc::new(policy),
                host.clone(),
                transport,
                [(); 3].map(|()| random()),
            ),
            host,
        };
        worker.run_actions();
        worker
    }

    /// Returns `None` if no rule applies.
    pub fn on_request(&mut self, stream: StreamId, has_body: bool) -> Option<(RequestId, Step)> {
        let mut request = EnvoyRequest::default();
        request.has_body = has_body;
        let redirect =
            self.engine.expects_redirect().then(|| redirect::follow(&mut request)).flatten();
        let (id, step) = self.engine.handle_request(stream, &request, redirect)?;
        if step == Step::Reject {
            self.send_rejection(id, &request);
        }
        self.run_actions();
        Some((id, step))
    }

    pub fn on_response(&mut self, id: RequestId) {
        if self.engine.handle_response(id, &EnvoyResponse) {
            self.engine.write_quota_headers(id, &mut EnvoyResponse);
            let AccessLogFields { would_reject, delayed } = self.engine.access_log_fields(id);
            if let Some(rule) = would_reject {
                abi::set_property("tidegate_would_reject", rule.as_bytes());
            }
            if let Some(rule) = delayed {
                abi::set_property("tidegate_delayed", rule.as_bytes());
            }
        }
        self.run_actions();
    }

    pub fn on_end(&mut self, id: RequestId) {
        self.engine.handle_end(id);
        self.run_actions();
    }

    /// The stream has ended with no response, so it was either aborted or redirected.
    #[inline(never)]
    pub fn on_unanswered_end(&mut self, id: Option<RequestId>) {
        if redirect::has_happened() {
            self.engine.handle_redirect(redirect::leave_note(), id, self.loaded.may_be_replaced());
        } else if let Some(id) = id {
            self.engine.handle_end(id);
        }
        self.run_actions();
    }

    pub fn on_queue_ready(&mut self) {
        while self.waker.receive().is_some() {}
        self.engine.handle_wake();
        self.run_actions();
    }

    pub fn on_tick(&mut self) {
        self.waker.renew();
        self.engine.handle_timer();
        self.run_actions();
    }

    pub fn on_call_response(&mut self, token: u32, body: Option<Vec<u8>>) {
        self.redis.on_response(token, body, &mut self.engine);
        self.run_actions();
    }

    fn run_actions(&mut self) {
        while let Some(action) = self.engine.poll_action() {
            self.run(action);
        }
    }

    #[inline(never)]
    fn run(&mut self, action: Action) {
        match action {
            Action::Resume(stream) => {
                self.in_stream(stream, |_| _ = hostcalls::resume_http_request())
            }
            Action::Reject(stream, id) => {
                self.in_stream(stream, |worker| {
                    worker.send_rejection(id, &EnvoyRequest::default())
                });
            }
            Action::CallRedis(call) => self.redis.send(call, &mut self.engine),
            Action::Wake => self.host.enqueue(self.waker.queue(), &[]),
            // Setting the period restarts the timer, and the engine sets it again each time it fires.
            Action::SetTimer(wait) => _ = hostcalls::set_tick_period(Duration::from_millis(wait.0)),
        }
    }

    /// Only a callback of the root context may do this. A reply to one stream from the callback of
    /// another would stop both.
    fn in_stream(&mut self, stream: StreamId, act: impl FnOnce(&mut Self)) {
        if hostcalls::set_effective_context(stream).is_ok() {
            act(self);
            _ = hostcalls::set_effective_context(self.root);
        }
    }

    #[inline(never)]
    fn send_rejection(&mut self, id: RequestId, request: &EnvoyRequest) {
        self.reply_headers.clear();
        let reply = self.engine.write_rejection(id, request, &mut self.reply_headers);
        abi::send_reply(reply, self.reply_headers.encode());
    }
}
