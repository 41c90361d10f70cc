//! The floor: the host calls that a wasm rate limiter needs, made through the SDK, with no logic.
//!
//! Its configuration is one word: `allow`, `reject`, or `address` (allow, after one property read).

#![cfg(target_os = "wasi")]

use std::hint::black_box;

use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::{Action, ContextType};

const PAGE_KEY: &str = "floor";
const PAGE: [u8; 32] = [1; 32];

const QUOTA_HEADERS: [(&str, &str); 3] = [
    ("x-ratelimit-limit", "1000000000"),
    ("x-ratelimit-remaining", "999999999"),
    ("x-ratelimit-reset", "1800000000"),
];

// The benchmark fails if Tidegate's rejection differs from this one in size.
const REJECTION_HEADERS: [(&str, &str); 5] = [
    ("content-type", "application/problem+json"),
    ("retry-after", "43200"),
    ("x-ratelimit-limit", "3"),
    ("x-ratelimit-remaining", "0"),
    ("x-ratelimit-reset", "1800000000"),
];
const REJECTION_BODY: &str = r#"{"title":"Too Many Requests","status":429,"detail":"Rate limit exceeded.","rule":"api","retry_after":43200}"#;
const REJECTION_DETAILS: &str = "tidegate_rate_limited[api]";
const RESOURCE_EXHAUSTED: i32 = 8;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    // The SDK's wrapper cannot send details.
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_size: usize,
        body: *const u8,
        body_size: usize,
        headers: *const u8,
        headers_size: usize,
        grpc_status: i32,
    ) -> u32;
}

proxy_wasm::main! {{
    proxy_wasm::set_root_context(|_| Box::new(Floor::Allow));
}}

#[derive(Clone, Copy)]
enum Floor {
    Allow,
    AllowByAddress,
    Reject { headers: &'static [u8] },
}

impl Context for Floor {}

impl RootContext for Floor {
    fn on_configure(&mut self, _: usize) -> bool {
        *self = match self.get_plugin_configuration().as_deref() {
            Some(b"allow") => Floor::Allow,
            Some(b"address") => Floor::AllowByAddress,
            Some(b"reject") => Floor::Reject { headers: serialize(&REJECTION_HEADERS).leak() },
            _ => return false,
        };
        self.set_shared_data(PAGE_KEY, Some(&PAGE), None).is_ok()
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(*self))
    }
}

impl HttpContext for Floor {
    fn on_http_request_headers(&mut self, _: usize, _: bool) -> Action {
        black_box(self.get_http_request_headers_bytes());
        if let Floor::AllowByAddress = self {
            black_box(self.get_property(vec!["source", "address"]));
        }
        black_box(self.get_current_time());
        let (page, token) = self.get_shared_data(PAGE_KEY);
        if let Floor::Reject { headers } = self {
            reject(headers);
            return Action::Pause;
        }
        let _ = self.set_shared_data(PAGE_KEY, page.as_deref(), token);
        Action::Continue
    }

    fn on_http_response_headers(&mut self, _: usize, _: bool) -> Action {
        if !matches!(self, Floor::Reject { .. }) {
            for (name, value) in QUOTA_HEADERS {
                self.set_http_response_header(name, Some(value));
            }
        }
        Action::Continue
    }
}

fn reject(headers: &[u8]) {
    // SAFETY: each pointer comes with the length of the slice that it points to.
    unsafe {
        proxy_send_local_response(
            429,
            REJECTION_DETAILS.as_ptr(),
            REJECTION_DETAILS.len(),
            REJECTION_BODY.as_ptr(),
            REJECTION_BODY.len(),
            headers.as_ptr(),
            headers.len(),
            RESOURCE_EXHAUSTED,
        );
    }
}

/// The ABI's header map: the count, every length, then every string with a zero after it.
fn serialize(headers: &[(&str, &str)]) -> Vec<u8> {
    let strings = headers.iter().flat_map(|&(name, value)| [name, value]);
    let sizes = [headers.len()].into_iter().chain(strings.clone().map(str::len));
    sizes
        .flat_map(usize::to_le_bytes)
        .chain(strings.flat_map(|text| text.bytes().chain([0])))
        .collect()
}
