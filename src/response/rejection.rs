//! The reply to a request that is not allowed.

use std::time::{Duration, UNIX_EPOCH};

use super::rpc::{self, Protocol};
use super::{Headers, Responder, RuleText, escape, push_number, quota, title};
use crate::algorithm::Verdict;
use crate::limiter::{Charge, Outcome, Role, Transaction};
use crate::policy::{BadRequest, Piece, Response, Rule, Template};
use crate::time::{Clock, END_OF_TIME, Now, SECOND, Timestamp};

const PROBLEM_JSON: &str = "application/problem+json";

const NOTHING_ALLOWED: &str = "No requests are allowed, so waiting will not help.";
const NEVER_FITS: &str =
    "The request costs more than the limit can ever allow, so waiting will not help.";

/// All of a reply but its headers. One is reused, to keep its buffers.
#[derive(Debug, Default)]
pub struct Rejection {
    pub status: u16,
    pub grpc_status: i32,
    pub body: Vec<u8>,
    /// For the access log.
    pub details: Vec<u8>,
    /// In seconds. `None` if no wait would help.
    pub retry_after: Option<u64>,
}

impl Responder {
    pub fn reject(
        &self,
        protocol: Protocol,
        transaction: &Transaction,
        now: Now,
        rng: &mut fastrand::Rng,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        reply.body.clear();
        reply.details.clear();
        let (mut content_type, mut own) = (PROBLEM_JSON, &[][..]);
        match (&transaction.bad_request, transaction.deciding_charge()) {
            (Some(bad_request), _) => self.bad_request(bad_request, reply),
            (None, Some(charge)) if transaction.outcome == Outcome::Rejected => {
                let response = &self.policy.rules[charge.counter.rule].response;
                (content_type, own) = (&response.content_type, &response.headers);
                match own {
                    [] => self.quota_headers(transaction, || now, headers),
                    own => self.quota_headers(transaction, || now, &mut Except { own, headers }),
                }
                self.over_limit(transaction, charge, now, rng, headers, reply);
            }
            (None, _) => self.unavailable(transaction, headers, reply),
        }
        match protocol {
            Protocol::Http => headers.set("content-type", content_type.as_bytes()),
            _ => reply.translate(protocol, own, headers),
        }
    }

    #[cold]
    fn unavailable(
        &self,
        transaction: &Transaction,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        let rule = transaction
            .charges
            .iter()
            .find(|charge| charge.counter.clock == Clock::Redis)
            .map_or(0, |charge| charge.counter.rule);
        let rule_text = &self.rule_texts[rule];
        reply.begin(503, rpc::UNAVAILABLE, "tidegate_unavailable[", rule_text);
        reply.open_problem("The rate limit cannot be checked just now.", rule_text);
        reply.close_problem(Some(1));
        headers.set("retry-after", b"1");
    }

    #[cold]
    fn bad_request(&self, bad_request: &BadRequest, reply: &mut Rejection) {
        let cause = bad_request.cause.sentence_ending();
        let detail = [&escape::json(&bad_request.source), cause].concat();
        let rule_text = &self.rule_texts[bad_request.rule];
        reply.begin(400, rpc::INVALID_ARGUMENT, "tidegate_bad_request[", rule_text);
        reply.open_problem(&detail, rule_text);
        reply.close_problem(None);
    }

    fn over_limit(
        &self,
        transaction: &Transaction,
        charge: &Charge,
        now: Now,
        rng: &mut fastrand::Rng,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        let (rule, rule_text) =
            (&self.policy.rules[charge.counter.rule], &self.rule_texts[charge.counter.rule]);
        let response = &rule.response;
        let most_jitter = response.retry_jitter.0 / SECOND.0;
        let jitter = if most_jitter > 0 { rng.u64(..=most_jitter) } else { 0 };
        let retry_after = charge.result.verdict.retry_after().map(|seconds| seconds + jitter);
        if let (Verdict::Wait(wait), true) = (charge.result.verdict, response.retry_after_as_date) {
            let date =
                (now.on(Clock::Proxy) + wait).min(END_OF_TIME).since(Timestamp::EPOCH).seconds()
                    + jitter;
            let date = UNIX_EPOCH + Duration::from_secs(date);
            headers.set("retry-after", httpdate::fmt_http_date(date).as_bytes());
        } else if let Some(seconds) = retry_after {
            headers.set("retry-after", itoa::Buffer::new().format(seconds).as_bytes());
        }

        let detail = match charge.result.verdict {
            Verdict::Never if charge.counter.limit.limit == 0 => Some(NOTHING_ALLOWED),
            Verdict::Never => Some(NEVER_FITS),
            _ => None,
        };
        let is_banned = transaction.is_banned_by(charge.counter.rule);
        if is_banned || detail.is_some() {
            *reply = Rejection::over_limit(response, rule_text, is_banned, detail);
        } else {
            let Rejection { status, grpc_status, body, details, .. } =
                &self.usual_rejections[charge.counter.rule];
            (reply.status, reply.grpc_status) = (*status, *grpc_status);
            reply.body.extend_from_slice(body);
            reply.details.extend_from_slice(details);
        }
        reply.close_problem(retry_after);
        if response.body.is_some() || !response.headers.is_empty() {
            customise(rule, rule_text, charge, now, headers, reply);
        }
    }
}

impl Rejection {
    /// A rejection whose problem document is still open.
    pub(super) fn over_limit(
        response: &Response,
        rule_text: &RuleText,
        is_banned: bool,
        detail: Option<&str>,
    ) -> Self {
        let (details, usual_detail) = match is_banned {
            true => ("tidegate_banned[", "Banned after too many rejected requests."),
            false => ("tidegate_rate_limited[", "Rate limit exceeded."),
        };
        let mut reply = Self::default();
        reply.begin(response.status, rpc::RESOURCE_EXHAUSTED, details, rule_text);
        reply.open_problem(detail.unwrap_or(usual_detail), rule_text);
        reply
    }

    fn begin(&mut self, status: u16, grpc_status: i32, details: &str, rule_text: &RuleText) {
        (self.status, self.grpc_status) = (status, grpc_status);
        self.details = [details, &rule_text.header_name, "]"].concat().into();
    }

    /// Starts an RFC 9457 document. `detail` is already fit for a JSON string.
    fn open_problem(&mut self, detail: &str, rule_text: &RuleText) {
        let (title, status, rule) = (title::of(self.status), self.status, &rule_text.json_name);
        self.body =
            format!(r#"{{"title":"{title}","status":{status},"detail":"{detail}","rule":"{rule}""#)
                .into();
    }

    fn close_problem(&mut self, retry_after: Option<u64>) {
        self.retry_after = retry_after;
        if let Some(seconds) = retry_after {
            self.body.extend_from_slice(br#","retry_after":"#);
            push_number(&mut self.body, seconds);
        }
        self.body.push(b'}');
    }
}

/// Leaves out the headers that a rule writes itself, so that none is sent twice.
struct Except<'a, H> {
    own: &'a [(String, Template)],
    headers: &'a mut H,
}

impl<H: Headers> Headers for Except<'_, H> {
    fn set(&mut self, name: &str, value: &[u8]) {
        if self.own.iter().all(|(own, _)| own != name) {
            self.headers.set(name, value);
        }
    }

    fn claimed(&self, name: &str) -> Option<u64> {
        self.headers.claimed(name)
    }

    fn claim(&mut self, name: &str, urgency: u64) {
        self.headers.claim(name, urgency);
    }
}

/// Applies a rule's own body and headers.
#[cold]
fn customise(
    rule: &Rule,
    rule_text: &RuleText,
    charge: &Charge,
    now: Now,
    headers: &mut impl Headers,
    reply: &mut Rejection,
) {
    let is_limit = charge.counter.role == Role::Limit;
    let numbers = Numbers {
        limit: if is_limit { charge.counter.limit.limit } else { 0 },
        remaining: if is_limit { charge.result.quota.remaining } else { 0 },
        reset: quota::reset(charge, &rule.response, &|| now),
        retry_after: reply.retry_after,
    };
    if let Some(template) = &rule.response.body {
        let content_type = rule.response.content_type.to_ascii_lowercase();
        let is = |kind| content_type.contains(kind);
        let (name, never) = match () {
            _ if is("json") => (rule_text.json_name.clone(), "null"),
            _ if is("html") || is("xml") => (escape::markup(&rule.name), "never"),
            _ => (rule.name.clone(), "never"),
        };
        reply.body = fill(template, &name, &numbers, never);
    }
    for (name, template) in &rule.response.headers {
        if numbers.retry_after.is_some() || !template.contains(&Piece::RetryAfter) {
            headers.set(name, &fill(template, &rule_text.header_name, &numbers, ""));
        }
    }
}

/// What the placeholders stand for: the same as in the quota headers.
struct Numbers {
    limit: u64,
    remaining: u64,
    reset: u64,
    retry_after: Option<u64>,
}

/// `never` stands for `{retry_after}` when no wait would help.
fn fill(template: &[Piece], rule: &str, numbers: &Numbers, never: &str) -> Vec<u8> {
    let (mut out, mut digits) = (Vec::new(), itoa::Buffer::new());
    for piece in template {
        let value = match piece {
            Piece::Text(text) => Err(text.as_str()),
            Piece::Rule => Err(rule),
            Piece::Limit => Ok(numbers.limit),
            Piece::Remaining => Ok(numbers.remaining),
            Piece::Reset => Ok(numbers.reset),
            Piece::RetryAfter => numbers.retry_after.ok_or(never),
        };
        let text = value.map_or_else(|text| text, |number| digits.format(number));
        out.extend_from_slice(text.as_bytes());
    }
    out
}
