//! The context of one HTTP stream.

use std::cell::RefCell;
use std::rc::Rc;

use proxy_wasm::traits::{Context, HttpContext};
use proxy_wasm::types::Action;

use super::worker::Worker;
use crate::engine::{RequestId, Step};

pub struct Stream {
    id: u32,
    worker: Rc<RefCell<Worker>>,
    request: Option<RequestId>,
    has_response: bool,
}

impl Stream {
    pub fn new(id: u32, worker: Rc<RefCell<Worker>>) -> Self {
        Self { id, worker, request: None, has_response: false }
    }
}

impl Context for Stream {}

impl HttpContext for Stream {
    fn on_http_request_headers(&mut self, _headers: usize, end_of_stream: bool) -> Action {
        let Some((request, step)) = self.worker.borrow_mut().on_request(self.id, !end_of_stream)
        else {
            return Action::Continue;
        };
        self.request = Some(request);
        // Envoy keeps a paused request's body, and stops reading when its buffer is full.
        if step == Step::Continue { Action::Continue } else { Action::Pause }
    }

    fn on_http_response_headers(&mut self, _headers: usize, _end_of_stream: bool) -> Action {
        self.has_response = true;
        if let Some(request) = self.request {
            self.worker.borrow_mut().on_response(request);
        }
        Action::Continue
    }
}

/// The SDK drops a context in `proxy_on_delete`, which Envoy calls however a stream ends.
impl Drop for Stream {
    fn drop(&mut self) {
        if !self.has_response {
            self.worker.borrow_mut().on_unanswered_end(self.request);
        } else if let Some(request) = self.request {
            self.worker.borrow_mut().on_end(request);
        }
    }
}

/// Envoy sends no streams to a plugin that refused its policy, but the SDK would panic if one came.
pub struct Unconfigured;

impl Context for Unconfigured {}

impl HttpContext for Unconfigured {}
