//! The root context: one for each plugin on each thread.

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::ContextType;

use super::abi;
use super::stream::{Stream, Unconfigured};
use super::worker::Worker;
use crate::policy::{Policy, Problem};

pub struct Root {
    id: u32,
    worker: Option<Rc<RefCell<Worker>>>,
}

impl Root {
    pub fn new(id: u32) -> Self {
        Self { id, worker: None }
    }

    fn load(&self) -> Result<Worker, Vec<Problem>> {
        let plugin_name =
            abi::property(b"plugin_name").and_then(|name| String::from_utf8(name).ok());
        let configuration = self.get_plugin_configuration().unwrap_or_default();
        let policy = Policy::from_json(
            &configuration,
            plugin_name.as_deref().filter(|name| !name.is_empty()),
        )?;
        let variable = policy.redis.as_ref().and_then(|redis| redis.password_env.as_ref());
        // One proxy's environment is no reason to refuse a policy: without the password, Redis counts as down.
        let password = variable
            .and_then(|variable| std::env::var(variable).ok())
            .filter(|password| !password.is_empty());
        Ok(Worker::new(self.id, policy, password.as_deref()))
    }

    fn with_worker(&self, act: impl FnOnce(&mut Worker)) {
        if let Some(worker) = &self.worker {
            act(&mut worker.borrow_mut());
        }
    }
}

impl Context for Root {
    fn on_http_call_response(
        &mut self,
        token: u32,
        _headers: usize,
        body_size: usize,
        _trailers: usize,
    ) {
        let body =
            (body_size > 0).then(|| self.get_http_call_response_body(0, body_size)).flatten();
        self.with_worker(|worker| worker.on_call_response(token, body));
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, _size: usize) -> bool {
        match self.load() {
            Ok(worker) => self.worker = Some(Rc::new(RefCell::new(worker))),
            // What the filter logs is the only reason that Envoy will show.
            Err(problems) => problems
                .iter()
                .for_each(|problem| log::error!("tidegate: policy refused: {problem}")),
        }
        self.worker.is_some()
    }

    fn on_tick(&mut self) {
        self.with_worker(Worker::on_tick);
    }

    fn on_queue_ready(&mut self, _queue: u32) {
        self.with_worker(Worker::on_queue_ready);
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(match &self.worker {
            Some(worker) => Box::new(Stream::new(id, worker.clone())),
            None => Box::new(Unconfigured),
        })
    }
}
