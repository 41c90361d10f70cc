//! The reply to a request that is not admitted.

use std::time::{Duration, UNIX_EPOCH};

use super::{Headers, Responder, escape, push_number};
use crate::algorithm::Verdict;
use crate::limiter::{Line, Role, Standing, Tab};
use crate::policy::{BadRequest, BadRequestCause, Piece};
use crate::time::{Clock, END_OF_TIME, Now, SECOND};

const PROBLEM_JSON: &[u8] = b"application/problem+json";

const GRPC_INVALID_ARGUMENT: i32 = 3;
const GRPC_RESOURCE_EXHAUSTED: i32 = 8;
const GRPC_UNAVAILABLE: i32 = 14;

/// All of a reply but its headers. One is reused, to keep its buffers.
#[derive(Debug, Default)]
pub struct Rejection {
    pub status: u16,
    pub grpc_status: i32,
    pub body: Vec<u8>,
    /// For the access log.
    pub details: Vec<u8>,
}

impl Responder {
    pub fn reject(
        &self,
        tab: &Tab,
        now: Now,
        rng: &mut fastrand::Rng,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        reply.body.clear();
        if let Some(bad_request) = &tab.bad_request {
            self.bad_request(bad_request, headers, reply);
        } else if let Some(line) =
            tab.deciding_line().filter(|_| tab.standing == Standing::Rejected)
        {
            self.quota_headers(tab, || now, headers);
            self.over_limit(tab, line, now, rng, headers, reply);
        } else {
            let rule = tab
                .lines
                .iter()
                .find(|line| line.clock == Clock::Redis)
                .map_or(0, |line| line.rule);
            self.begin(reply, 503, GRPC_UNAVAILABLE, "tidegate_unavailable[", rule);
            self.problem(
                reply,
                "Service Unavailable",
                "The rate limit cannot be checked just now.",
                rule,
                Some(1),
            );
            headers.set("content-type", PROBLEM_JSON);
            headers.set("retry-after", b"1");
        }
    }

    fn bad_request(
        &self,
        bad_request: &BadRequest,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        let cause = match bad_request.cause {
            BadRequestCause::Missing => " is missing.",
            BadRequestCause::TooManyValues => " has too many different values.",
        };
        let detail = [&escape::json(&bad_request.source), cause].concat();
        self.begin(reply, 400, GRPC_INVALID_ARGUMENT, "tidegate_bad_request[", bad_request.rule);
        self.problem(reply, "Bad Request", &detail, bad_request.rule, None);
        headers.set("content-type", PROBLEM_JSON);
    }

    fn over_limit(
        &self,
        tab: &Tab,
        line: &Line,
        now: Now,
        rng: &mut fastrand::Rng,
        headers: &mut impl Headers,
        reply: &mut Rejection,
    ) {
        let response = &self.policy.rules[line.rule].response;
        let banned = tab.is_banned_by(line.rule);
        let details = if banned { "tidegate_banned[" } else { "tidegate_rate_limited[" };
        self.begin(reply, response.status, GRPC_RESOURCE_EXHAUSTED, details, line.rule);

        let jitter = rng.u64(..=response.retry_jitter / SECOND);
        let retry_after = line.verdict.retry_after().map(|seconds| seconds + jitter);
        if let (Verdict::Wait(wait), true) = (line.verdict, response.retry_after_as_date) {
            let date = (now.on(Clock::Proxy) + wait).min(END_OF_TIME).div_ceil(SECOND) + jitter;
            let date = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(date));
            headers.set("retry-after", date.as_bytes());
        } else if let Some(seconds) = retry_after {
            headers.set("retry-after", itoa::Buffer::new().format(seconds).as_bytes());
        }

        let limit = if line.role == Role::Limit { line.limit.limit } else { 0 };
        let wording = &self.wordings[line.rule];
        headers.set("content-type", response.content_type.as_bytes());
        if let Some(template) = &response.body {
            let is = |kind| response.content_type.to_ascii_lowercase().contains(kind);
            let name = &self.policy.rules[line.rule].name;
            let (rule, never) = match () {
                _ if is("json") => (wording.json_name.clone(), "null"),
                _ if is("html") || is("xml") => (escape::markup(name), "never"),
                _ => (name.clone(), "never"),
            };
            fill(template, &rule, limit, retry_after.ok_or(never), &mut reply.body);
        } else {
            let detail = match line.verdict {
                Verdict::Never if line.limit.limit == 0 => {
                    "No requests are allowed, so waiting will not help."
                }
                Verdict::Never => {
                    "The request costs more than the limit can ever allow, so waiting will not help."
                }
                _ if banned => "Banned after too many rejected requests.",
                _ => "Rate limit exceeded.",
            };
            self.problem(reply, "Too Many Requests", detail, line.rule, retry_after);
        }

        for (name, template) in &response.headers {
            if retry_after.is_some() || !template.contains(&Piece::RetryAfter) {
                let mut value = Vec::new();
                fill(template, &wording.header_name, limit, retry_after.ok_or(""), &mut value);
                headers.set(name, &value);
            }
        }
    }

    fn begin(
        &self,
        reply: &mut Rejection,
        status: u16,
        grpc_status: i32,
        details: &str,
        rule: usize,
    ) {
        (reply.status, reply.grpc_status) = (status, grpc_status);
        reply.details.clear();
        reply.details.extend_from_slice(details.as_bytes());
        reply.details.extend_from_slice(self.wordings[rule].header_name.as_bytes());
        reply.details.push(b']');
    }

    /// An RFC 9457 document. `title` and `detail` are already fit for JSON strings.
    fn problem(
        &self,
        reply: &mut Rejection,
        title: &str,
        detail: &str,
        rule: usize,
        retry_after: Option<u64>,
    ) {
        let body = &mut reply.body;
        let mut status = itoa::Buffer::new();
        let (status, rule) = (status.format(reply.status), &self.wordings[rule].json_name);
        for part in [
            r#"{"title":""#,
            title,
            r#"","status":"#,
            status,
            r#","detail":""#,
            detail,
            r#"","rule":""#,
            rule,
        ] {
            body.extend_from_slice(part.as_bytes());
        }
        body.push(b'"');
        if let Some(seconds) = retry_after {
            body.extend_from_slice(br#","retry_after":"#);
            push_number(body, seconds);
        }
        body.push(b'}');
    }
}

fn fill(
    template: &[Piece],
    rule: &str,
    limit: u64,
    retry_after: Result<u64, &str>,
    out: &mut Vec<u8>,
) {
    for piece in template {
        match (piece, retry_after) {
            (Piece::Text(text), _) => out.extend_from_slice(text.as_bytes()),
            (Piece::Rule, _) => out.extend_from_slice(rule.as_bytes()),
            (Piece::Limit, _) => push_number(out, limit),
            (Piece::RetryAfter, Ok(seconds)) => push_number(out, seconds),
            (Piece::RetryAfter, Err(never)) => out.extend_from_slice(never.as_bytes()),
        }
    }
}
