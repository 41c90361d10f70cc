//! The policy: the JSON as written, its checks, and the compiled form that plans each request.

mod plan;
mod settings;

pub use plan::{BadRequest, BadRequestCause, Charge, Plan};
pub use settings::*;

use crate::digest::Digest;
use crate::request::Request;

pub struct Policy {
    pub name: String,
    /// `Digest::of(name)`.
    pub id: Digest,
    /// Whether the top-level `mode` is `shadow`.
    pub shadow: bool,
    pub max_memory: u64,
    pub redis: Option<Redis>,
    /// Sorted by name, so that a lower index wins a tie.
    pub rules: Vec<Rule>,
}

/// One thing that is wrong with a policy. It displays as "place: cause; fix".
#[derive(Debug, thiserror::Error)]
#[error("{place}: {message}")]
pub struct Problem {
    /// Such as `rules[2].limits[0].window`.
    pub place: String,
    pub message: String,
}

impl Policy {
    /// Compiles a plugin's configuration, or lists everything that is wrong with it.
    pub fn from_json(
        _configuration: &[u8],
        _plugin_name: Option<&str>,
    ) -> Result<Self, Vec<Problem>> {
        Err(Vec::new())
    }

    /// Replaces the contents of `plan` with what this request must be charged.
    pub fn plan(&self, _request: &impl Request, _plan: &mut Plan) {}
}
