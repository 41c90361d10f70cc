//! The fields of each object in a policy. The loader knows no others, and the JSON Schema is
//! generated from them.

// The filter needs only the names.
#![cfg_attr(not(feature = "inspect"), allow(dead_code))]

use Shape::{
    Amount, Duration, Either, Flag, Integer, List, Map, Object, Offset, Share, Size, Source,
    Status, Text, Word,
};

pub struct Field {
    pub name: &'static str,
    pub is_required: bool,
    #[cfg(feature = "inspect")]
    pub shape: Shape,
    #[cfg(feature = "inspect")]
    pub about: &'static str,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Flag,
    /// A limit, burst or cost.
    Amount,
    Integer(u64, u64),
    Share,
    Duration,
    /// From UTC.
    Offset,
    Size,
    Source,
    Status,
    Word(&'static [&'static str]),
    /// A list, or a single item.
    List(&'static Shape),
    /// An object whose names are the user's own.
    Map(&'static Shape),
    /// With its name in the schema.
    Object(&'static str, &'static [Field]),
    Either(&'static Shape, &'static Shape),
}

#[cfg_attr(not(feature = "inspect"), allow(unused_variables))]
const fn optional(name: &'static str, shape: Shape, about: &'static str) -> Field {
    Field {
        name,
        is_required: false,
        #[cfg(feature = "inspect")]
        shape,
        #[cfg(feature = "inspect")]
        about,
    }
}

const fn required(name: &'static str, shape: Shape, about: &'static str) -> Field {
    Field { is_required: true, ..optional(name, shape, about) }
}

pub const MODES: &[&str] = &["enforce", "shadow"];
pub const SCOPES: &[&str] = &["proxy", "fleet"];
pub const ON_MISSING_KEY: &[&str] = &["ip", "shared", "skip", "reject"];
pub const ALGORITHMS: &[&str] = &[
    "fixed_window",
    "sliding_log",
    "sliding_counter",
    "token_bucket",
    "leaky_bucket",
    "concurrency",
];
pub const ALIGNS: &[&str] = &["clock", "first_request", "staggered"];
pub const QUOTA_HEADERS: &[&str] = &["x-ratelimit", "ietf"];
pub const RESETS: &[&str] = &["epoch", "seconds"];
pub const RETRY_AFTERS: &[&str] = &["seconds", "date"];
pub const ON_ERROR: &[&str] = &["local", "allow", "reject"];

const TEXTS: Shape = List(&Text);
const MATCHES: Shape = List(&Object("match", &MATCH));
const LIMITS: Shape = List(&Object("limit", &LIMIT));
const COST: Shape = Either(&Amount, &Object("sourced_cost", &SOURCED_COST));
const REPLY: Shape = Object("response", &RESPONSE);

#[rustfmt::skip]
pub const POLICY: [Field; 10] = [
    required("rules", List(&Object("rule", &RULE)), "Every rule that matches a request applies to it."),
    optional("name", Text, "Policies with different names never share a counter. Required with `redis`. Default: the plugin's name."),
    optional("exempt", MATCHES, "Requests that no rule applies to."),
    optional("client_ip", Object("client_ip", &CLIENT_IP), "Where the client's address comes from."),
    optional("jwt_payload", Text, "The `payload_in_metadata` of Envoy's jwt_authn filter. Default: `payload`, as in Istio."),
    optional("response", REPLY, "The rejection and the quota headers."),
    optional("mode", Word(MODES), "`shadow` counts and reports, but never rejects, delays or adds headers. Default: `enforce`."),
    optional("max_memory", Size, "The most that this policy's counters may take in one proxy. Default: `64MiB`."),
    optional("redis", Object("redis", &REDIS), "Shares the counters between proxies."),
    optional("$schema", Text, "Where an editor finds this schema. The filter ignores it."),
];

#[rustfmt::skip]
pub const RULE: [Field; 14] = [
    required("name", Text, "Unique in the policy. Shown in the reply, the metrics and the access log."),
    required("limits", LIMITS, "A request passes only if all of them have room."),
    optional("match", MATCHES, "The requests that the rule applies to: one match must hold. Default: all."),
    optional("unless", MATCHES, "Requests that the rule leaves alone."),
    optional("key", List(&Source), "What identifies a client. `[]` is one counter for everybody. Default: `ip`."),
    optional("on_missing_key", Word(ON_MISSING_KEY), "When a key source is absent: use the address in its place (default), one shared counter, no limit, or a 400."),
    optional("overrides", List(&Object("override", &OVERRIDE)), "The first that matches replaces the rule's limits, its cost, or both."),
    optional("cost", COST, "What one request takes. Default: 1."),
    optional("count", Object("count", &COUNT), "Gives the cost back unless the response has one of these statuses."),
    optional("ban", Object("ban", &BAN), "Shuts out a client that keeps being rejected."),
    optional("jitter", Object("jitter", &JITTER), "Holds a share of requests for a random time before deciding."),
    optional("scope", Word(SCOPES), "Where the rule counts. Default: `fleet` with `redis`, else `proxy`."),
    optional("mode", Word(MODES), "Replaces the policy's `mode` for this rule."),
    optional("response", REPLY, "Replaces the policy's `response`, field by field."),
];

#[rustfmt::skip]
pub const MATCH: [Field; 8] = [
    optional("path", TEXTS, "The whole path, or a template such as `/users/{id}`."),
    optional("path_prefix", TEXTS, "Ends at a segment: `/api` covers `/api/x`, but not `/apiary`."),
    optional("path_regex", TEXTS, "Must cover the whole path."),
    optional("method", TEXTS, "In any letter case. `GET` covers `HEAD` too."),
    optional("host", TEXTS, "Such as `example.com` or `*.example.com`. The port is ignored."),
    optional("route", TEXTS, "The name of Envoy's route."),
    optional("ip", TEXTS, "Addresses or CIDR ranges."),
    optional("values", Map(&Either(&TEXTS, &Object("condition", &CONDITION))), "A condition for each source, such as {\"header:x-plan\": \"pro\"}."),
];

#[rustfmt::skip]
pub const CONDITION: [Field; 4] = [
    optional("prefix", TEXTS, "The value starts with this."),
    optional("regex", TEXTS, "Must cover the whole value."),
    optional("contains", TEXTS, "One item of a list, or one of the space-separated words of a string."),
    optional("present", Flag, "Whether the source has a value that is not empty."),
];

#[rustfmt::skip]
pub const OVERRIDE: [Field; 3] = [
    required("match", MATCHES, "The requests that get these terms."),
    optional("limits", LIMITS, "In place of the rule's limits, on the rule's counters. `[]` is unlimited."),
    optional("cost", COST, "In place of the rule's cost."),
];

#[rustfmt::skip]
pub const LIMIT: [Field; 7] = [
    required("limit", Either(&Amount, &Object("sourced_limit", &SOURCED_LIMIT)), "How much a client may use in a window. 0 rejects everything."),
    optional("window", Duration, "Seconds, a duration such as `1m`, or `month`. Required, except for concurrency and a limit of 0."),
    optional("algorithm", Word(ALGORITHMS), "How use is counted. Default: `fixed_window`."),
    optional("align", Word(ALIGNS), "Where a fixed window starts. Default: `clock`."),
    optional("utc_offset", Offset, "Moves the boundaries of a fixed window on the clock to this offset from UTC, such as `+09:00`."),
    optional("burst", Amount, "What a token bucket holds. Default: `limit`."),
    optional("max_delay", Duration, "How long a bucket may hold a request back. Required for leaky_bucket."),
];

#[rustfmt::skip]
pub const SOURCED_LIMIT: [Field; 2] = [
    required("from", Source, "A `jwt:` or `property:` source that holds the limit."),
    required("default", Amount, "The limit when the source holds no number."),
];

#[rustfmt::skip]
pub const SOURCED_COST: [Field; 2] = [
    required("from", Source, "A source that holds the cost, or `response_header:NAME` to correct it afterwards."),
    optional("default", Amount, "The cost when the source is absent, or until the response comes. Default: 1."),
];

#[rustfmt::skip]
pub const COUNT: [Field; 1] = [
    required("status", List(&Status), "Statuses such as 401, or classes such as `5xx`."),
];

#[rustfmt::skip]
pub const BAN: [Field; 3] = [
    required("after", Integer(1, 1_000), "How many rejections lead to a ban."),
    required("within", Duration, "The time in which they must fall."),
    required("for", Duration, "How long the ban lasts."),
];

#[rustfmt::skip]
pub const JITTER: [Field; 2] = [
    required("fraction", Share, "The share of requests to hold."),
    required("max_delay", Duration, "The longest that one is held."),
];

#[rustfmt::skip]
pub const CLIENT_IP: [Field; 4] = [
    optional("from", Text, "`envoy` (default), or `header:NAME` behind a trusted balancer."),
    optional("hops", Integer(1, 100), "Which address of the header, counted from its end. Default: 1."),
    optional("ipv4_prefix", Integer(0, 32), "How many bits of an IPv4 address are the key. Default: 32."),
    optional("ipv6_prefix", Integer(0, 128), "How many bits of an IPv6 address are the key. Default: 64."),
];

#[rustfmt::skip]
pub const RESPONSE: [Field; 9] = [
    optional("status", Integer(400, 599), "The status of a rejection. Default: 429."),
    optional("body", Text, "The body of a rejection. {rule}, {limit}, {remaining}, {reset} and {retry_after} are filled in."),
    optional("content_type", Text, "The body's type. Default: `application/problem+json`, or plain text for a body that is not JSON."),
    optional("headers", Map(&Text), "More headers for a rejection, with the body's placeholders."),
    optional("quota_headers", List(&Word(QUOTA_HEADERS)), "Which quota headers to send. Default: `x-ratelimit`."),
    optional("header_suffix", Text, "Reports the rule apart: `-Tokens` gives X-RateLimit-Limit-Tokens and so on."),
    optional("reset", Word(RESETS), "X-RateLimit-Reset as Unix time (default), or as seconds from now."),
    optional("retry_after", Word(RETRY_AFTERS), "Retry-After as seconds (default), or as an HTTP date."),
    optional("retry_jitter", Duration, "Up to this much is added to Retry-After at random."),
];

#[rustfmt::skip]
pub const REDIS: [Field; 8] = [
    required("cluster", Text, "The Envoy cluster that leads to Redis or Valkey."),
    optional("username", Text, "The ACL user. Needs `password_env`."),
    optional("password_env", Text, "The variable of the VM's environment that holds the password."),
    optional("database", Integer(0, i32::MAX as u64), "The database's number. Default: 0."),
    optional("timeout", Duration, "The longest that a request waits for Redis. Default: `100ms`."),
    optional("max_calls", Integer(1, 100_000), "The most calls a second from one proxy. Default: 200."),
    optional("on_error", Word(ON_ERROR), "While Redis is down: limit in each proxy (default), allow, or answer 503. While it is only slow, `allow` limits in each proxy too."),
    optional("overdraft", Integer(0, 1_000_000), "How many requests of one client a proxy may admit before Redis confirms them. Default: 0."),
];
