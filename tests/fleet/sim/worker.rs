//! A host for the engine, with the agenda in place of Envoy.

use std::collections::HashMap;
use std::sync::Arc;

use tidegate::engine::{Action, Engine, RequestId, Step};
use tidegate::fleet::batching::BatchingTransport;
use tidegate::fleet::transport::{CallError, RedisCall};
use tidegate::policy::Policy;

use super::agenda::Event;
use super::host::WorkerHost;
use super::{Exchange, MS, Micros, Outcome};

pub struct Worker {
    pub proxy: usize,
    /// Its policy has been replaced, and it goes when its last stream ends.
    pub is_draining: bool,
    /// Its thread does not run until then.
    pub frozen_until: Micros,
    host: WorkerHost,
    engine: Engine<WorkerHost>,
    streams: HashMap<usize, RequestId>,
    /// Identifies the timer that was set last.
    timer: u64,
}

impl Worker {
    pub fn new(proxy: usize, policy: Arc<Policy>, host: WorkerHost) -> Self {
        let [for_transport, random @ ..] = [(); 4].map(|()| host.agenda.rng().u64(..));
        let transport = BatchingTransport::for_policy(&policy, host.clone(), None, for_transport);
        let mut worker = Self {
            proxy,
            is_draining: false,
            frozen_until: 0,
            engine: Engine::new(policy, host.clone(), transport, random),
            streams: HashMap::new(),
            timer: 0,
            host,
        };
        worker.run_actions(&mut []);
        worker
    }

    pub fn has_drained(&self) -> bool {
        self.is_draining && !self.has_streams()
    }

    pub fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    pub fn open_streams(&self) -> impl Iterator<Item = usize> {
        self.streams.keys().copied()
    }

    pub fn on_request(&mut self, stream: usize, exchanges: &mut [Exchange]) {
        let exchange = &mut exchanges[stream];
        let started = self.engine.handle_request(stream as u32, &exchange.request.headers(), None);
        let (id, step) =
            started.unwrap_or_else(|| panic!("no rule applies to {:?}", exchange.request));
        self.streams.insert(stream, id);
        if let Some(wait) = exchange.request.leaves_after {
            self.after(wait, Event::ClientLeaves(stream));
        }
        match step {
            Step::Pause => {}
            Step::Continue => self.forward(stream, exchange),
            Step::Reject => self.reject(stream, exchange),
        }
        assert!(self.run_actions(exchanges).is_none(), "Redis was called from a stream's callback");
    }

    /// Returns a call to make.
    pub fn handle(&mut self, event: Event, exchanges: &mut [Exchange]) -> Option<RedisCall> {
        match event {
            Event::QueueReady => self.engine.handle_wake(),
            Event::Tick(timer) if timer == self.timer => self.engine.handle_timer(),
            Event::UpstreamResponse(stream) => self.respond(stream, &mut exchanges[stream]),
            Event::ClientLeaves(stream) => self.end(stream, &mut exchanges[stream]),
            Event::CallResponse(call, body) => {
                let reply = body.as_deref().ok_or(CallError::NotSent("the connection failed"));
                self.engine.handle_redis_reply(call, reply);
            }
            Event::Tick(_) | Event::CallArrives(..) => {}
        }
        self.run_actions(exchanges)
    }

    fn run_actions(&mut self, exchanges: &mut [Exchange]) -> Option<RedisCall> {
        let mut call = None;
        while let Some(action) = self.engine.poll_action() {
            let agenda = self.host.agenda.clone();
            match action {
                Action::Resume(stream) => {
                    self.forward(stream as usize, &mut exchanges[stream as usize])
                }
                Action::Reject(stream, _) => {
                    self.reject(stream as usize, &mut exchanges[stream as usize])
                }
                Action::CallRedis(new) => call = Some(new),
                Action::Wake => {
                    let lateness = agenda.rng().u64(..=agenda.wake_lateness.get());
                    self.after(lateness, Event::QueueReady);
                }
                Action::SetTimer(wait) => {
                    let lateness = agenda.rng().u64(..=agenda.timer_lateness.get());
                    self.timer = agenda.new_token();
                    self.after(wait.0 * MS + lateness, Event::Tick(self.timer));
                }
            }
        }
        call
    }

    fn decide(&self, stream: usize, exchange: &mut Exchange, outcome: Outcome) {
        assert!(self.streams.contains_key(&stream), "an ended stream was resumed");
        assert_eq!(exchange.outcome, Outcome::Undecided, "a request was decided twice");
        (exchange.outcome, exchange.decided) = (outcome, self.host.agenda.now());
    }

    fn forward(&mut self, stream: usize, exchange: &mut Exchange) {
        self.decide(stream, exchange, Outcome::Admitted);
        self.after(exchange.request.lasts, Event::UpstreamResponse(stream));
    }

    fn reject(&mut self, stream: usize, exchange: &mut Exchange) {
        let id = self.streams[&stream];
        let reply = self.engine.write_rejection(id, &exchange.request.headers(), exchange);
        let status = reply.status;
        let outcome = match status {
            429 if reply.details.starts_with(b"tidegate_banned") => Outcome::Banned,
            429 => Outcome::Limited,
            503 => Outcome::Unavailable,
            other => panic!("status {other}"),
        };
        self.decide(stream, exchange, outcome);
        // The filter sees its own reply go by.
        assert!(!self.engine.handle_response(id, &Some(status)));
        self.end(stream, exchange);
    }

    fn respond(&mut self, stream: usize, exchange: &mut Exchange) {
        let Some(&id) = self.streams.get(&stream) else { return };
        assert!(self.engine.handle_response(id, &exchange.request));
        self.engine.write_quota_headers(id, exchange);
        self.end(stream, exchange);
    }

    fn end(&mut self, stream: usize, exchange: &mut Exchange) {
        if let Some(id) = self.streams.remove(&stream) {
            exchange.ended = Some(self.host.agenda.now());
            self.engine.handle_end(id);
        }
    }

    fn after(&self, delay: Micros, event: Event) {
        self.host.agenda.after(delay, self.host.worker, event);
    }
}
