//! What a policy asks of one request.

use std::sync::Arc;

use super::reader::Scratch;
use crate::algorithm::Limit;
use crate::digest::Digest;

/// Reuse one for many requests: it keeps the buffers that planning needs.
#[derive(Debug, Default)]
pub struct Plan {
    /// In the order of the rules. No two have the same rule and client.
    pub charges: Vec<RuleCharge>,
    /// In the order of the rules, and at most one for each.
    pub bad_requests: Vec<BadRequest>,
    /// The address was needed, and it was one that the caller chose.
    pub untrusted_address: bool,
    pub(super) scratch: Scratch,
}

/// One client's use of one rule.
#[derive(Clone, Debug)]
pub struct RuleCharge {
    /// An index into the policy's rules.
    pub rule: usize,
    /// The hash of the policy's name, the rule's name and the key.
    pub client: Digest,
    /// No two use the same counter. Empty when an override makes the client unlimited.
    pub limits: Arc<[Limit]>,
    /// What is taken first.
    pub cost: u64,
    /// The response header, in lower case, that corrects the cost.
    pub cost_header: Option<Arc<str>>,
    /// Several clients share this counter because they lack a key, or it counts preflights. Such a
    /// counter is never banned.
    pub shared_by_fallback: bool,
}

/// A reason to answer 400.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadRequest {
    pub rule: usize,
    /// As the policy writes it, such as `header:x-api-key`.
    pub source: Arc<str>,
    pub cause: BadRequestCause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadRequestCause {
    Missing,
    TooManyValues,
    /// The source of a cost.
    NotANumber,
}

impl BadRequestCause {
    /// What follows the source's name in the sentence that the client is sent.
    pub fn sentence_ending(self) -> &'static str {
        match self {
            Self::Missing => " is missing.",
            Self::TooManyValues => " has too many different values.",
            Self::NotANumber => " must be a plain decimal number, such as 25.",
        }
    }
}
