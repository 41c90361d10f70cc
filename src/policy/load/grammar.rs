//! The fields of each object in a policy. The loader accepts no others, and the JSON Schema is
//! generated from them.

use super::field::Shape::{
    self, Amount, Duration, Either, Flag, Integer, List, Map, Object, Offset, Share, Size, Source,
    Status, Text, Word,
};
use super::field::{Field, Words, object, optional, required, words};
use super::node::Node;
use crate::algorithm::{Algorithm, Align};
use crate::policy::{OnError, OnMissingKey};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QuotaHeaders {
    XRateLimit,
    Ietf,
}

pub const MODE_IS_SHADOW: Words<bool> = words!("enforce" => false, "shadow" => true);
pub const SCOPE_IS_FLEET: Words<bool> = words!("proxy" => false, "fleet" => true);
pub const RESET_IS_SECONDS: Words<bool> = words!("epoch" => false, "seconds" => true);
pub const RETRY_AFTER_IS_DATE: Words<bool> = words!("seconds" => false, "date" => true);

pub const ON_MISSING_KEY: Words<OnMissingKey> = words! {
    "ip" => OnMissingKey::Ip,
    "shared" => OnMissingKey::Shared,
    "skip" => OnMissingKey::Skip,
    "reject" => OnMissingKey::Reject,
};

pub const ALGORITHMS: Words<Algorithm> = words! {
    "fixed_window" => Algorithm::FixedWindow,
    "sliding_log" => Algorithm::SlidingLog,
    "sliding_counter" => Algorithm::SlidingCounter,
    "token_bucket" => Algorithm::TokenBucket,
    "leaky_bucket" => Algorithm::LeakyBucket,
    "concurrency" => Algorithm::Concurrency,
};

pub const ALIGNS: Words<Align> = words! {
    "clock" => Align::Clock,
    "first_request" => Align::FirstRequest,
    "staggered" => Align::Staggered,
};

pub const QUOTA_HEADERS: Words<QuotaHeaders> = words! {
    "x-ratelimit" => QuotaHeaders::XRateLimit,
    "ietf" => QuotaHeaders::Ietf,
};

pub const ON_ERROR: Words<OnError> = words! {
    "local" => OnError::Local,
    "allow" => OnError::Allow,
    "reject" => OnError::Reject,
};

const TEXTS: Shape = List(&Text);
const MATCHES: Shape = List(&Object("match", MatchFields::FIELDS));
const LIMITS: Shape = List(&Object("limit", LimitFields::FIELDS));
const COST: Shape = Either(&Amount, &Object("sourced_cost", SourcedCostFields::FIELDS));
const REPLY: Shape = Object("response", ResponseFields::FIELDS);

object!(PolicyFields {
    required rules: List(&Object("rule", RuleFields::FIELDS)),
        "Every rule that matches a request applies to it.";
    optional name: Text,
        "Policies with different names never share a counter. Required with `redis`. Default: the plugin's name.";
    optional exempt: MATCHES,
        "Requests that no rule applies to.";
    optional client_ip: Object("client_ip", ClientIpFields::FIELDS),
        "Where the client's address comes from.";
    optional jwt_payload: Text,
        "The `payload_in_metadata` of Envoy's jwt_authn filter. Default: `payload`, as in Istio.";
    optional response: REPLY,
        "The rejection and the quota headers.";
    optional mode: Word(MODE_IS_SHADOW.names),
        "`shadow` counts and reports, but never rejects, delays or adds headers. Default: `enforce`.";
    optional max_memory: Size,
        "The most that this policy's counters may take in one proxy. Default: `64MiB`.";
    optional redis: Object("redis", RedisFields::FIELDS),
        "Shares the counters between proxies.";
    optional _schema as "$schema": Text,
        "Where an editor finds this schema. The filter ignores it.";
});

object!(RuleFields {
    required name: Text,
        "Unique in the policy. Shown in the reply, the metrics and the access log.";
    required limits: LIMITS,
        "A request passes only if all of them have room.";
    optional matching as "match": MATCHES,
        "The requests that the rule applies to: one match must hold. Default: all.";
    optional unless: MATCHES,
        "Requests that the rule leaves alone.";
    optional key: List(&Source),
        "What identifies a client. `[]` is one counter for everybody. Default: `ip`.";
    optional on_missing_key: Word(ON_MISSING_KEY.names),
        "When a key source is absent: use the address in its place (default), one shared counter, no limit, or a 400.";
    optional overrides: List(&Object("override", OverrideFields::FIELDS)),
        "The first that matches replaces the rule's limits, its cost, or both.";
    optional cost: COST,
        "What one request takes. Default: 1.";
    optional count: Object("count", CountFields::FIELDS),
        "Refunds the cost unless the response has one of these statuses.";
    optional ban: Object("ban", BanFields::FIELDS),
        "Bans a client that keeps being rejected.";
    optional jitter: Object("jitter", JitterFields::FIELDS),
        "Delays a share of requests for a random time before deciding.";
    optional scope: Word(SCOPE_IS_FLEET.names),
        "Where the rule counts. Default: `fleet` with `redis`, else `proxy`.";
    optional mode: Word(MODE_IS_SHADOW.names),
        "Replaces the policy's `mode` for this rule.";
    optional response: REPLY,
        "Replaces the policy's `response`, field by field.";
});

object!(MatchFields {
    optional path: TEXTS,
        "The whole path, or a template such as `/users/{id}`.";
    optional path_prefix: TEXTS,
        "Ends at a segment: `/api` covers `/api/x`, but not `/apiary`.";
    optional path_regex: TEXTS,
        "Must cover the whole path.";
    optional method: TEXTS,
        "In any letter case. `GET` covers `HEAD` too.";
    optional host: TEXTS,
        "Such as `example.com` or `*.example.com`. The port is ignored.";
    optional route: TEXTS,
        "The name of Envoy's route.";
    optional ip: TEXTS,
        "Addresses or CIDR ranges.";
    optional values: Map(&Either(&TEXTS, &Object("condition", ConditionFields::FIELDS))),
        "A condition for each source, such as {\"header:x-plan\": \"pro\"}.";
});

object!(ConditionFields {
    optional prefix: TEXTS,
        "The value starts with this.";
    optional regex: TEXTS,
        "Must cover the whole value.";
    optional contains: TEXTS,
        "One item of a list, or one of the space-separated words of a string.";
    optional present: Flag,
        "Whether the source has a value that is not empty.";
});

object!(OverrideFields {
    required matching as "match": MATCHES,
        "The requests that get these terms.";
    optional limits: LIMITS,
        "In place of the rule's limits, on the rule's counters. `[]` is unlimited.";
    optional cost: COST,
        "In place of the rule's cost.";
});

object!(LimitFields {
    required limit: Either(&Amount, &Object("sourced_limit", SourcedLimitFields::FIELDS)),
        "How much a client may use in a window. 0 rejects everything.";
    optional window: Duration,
        "Seconds, a duration such as `1m`, or `month`. Required, except for concurrency and a limit of 0.";
    optional algorithm: Word(ALGORITHMS.names),
        "How use is counted. Default: `fixed_window`.";
    optional align: Word(ALIGNS.names),
        "Where a fixed window starts. Default: `clock`.";
    optional utc_offset: Offset,
        "Moves the boundaries of a fixed window on the clock to this offset from UTC, such as `+09:00`.";
    optional burst: Amount,
        "What a token bucket holds. Default: `limit`.";
    optional max_delay: Duration,
        "How long a bucket may delay a request. Required for leaky_bucket.";
});

object!(SourcedLimitFields {
    required from: Source,
        "A `jwt:` or `property:` source that holds the limit.";
    required default: Amount,
        "The limit when the source holds no number.";
});

object!(SourcedCostFields {
    required from: Source,
        "A source that holds the cost, or `response_header:NAME` to correct it afterwards.";
    optional default: Amount,
        "The cost when the source is absent, or until the response comes. Default: 1.";
});

object!(CountFields {
    required status: List(&Status),
        "Statuses such as 401, or classes such as `5xx`.";
});

object!(BanFields {
    required after: Integer(1, 1_000),
        "How many rejections lead to a ban.";
    required within: Duration,
        "The time in which they must fall.";
    required duration as "for": Duration,
        "How long the ban lasts.";
});

object!(JitterFields {
    required fraction: Share,
        "The share of requests to delay.";
    required max_delay: Duration,
        "The longest that one is delayed.";
});

object!(ClientIpFields {
    optional from: Text,
        "`envoy` (default), or `header:NAME` behind a trusted balancer.";
    optional hops: Integer(1, 100),
        "Which address of the header, counted from its end. Default: 1.";
    optional ipv4_prefix: Integer(0, 32),
        "How many bits of an IPv4 address are the key. Default: 32.";
    optional ipv6_prefix: Integer(0, 128),
        "How many bits of an IPv6 address are the key. Default: 64.";
});

object!(ResponseFields {
    optional status: Integer(400, 599),
        "The status of a rejection. Default: 429.";
    optional body: Text,
        "The body of a rejection. {rule}, {limit}, {remaining}, {reset} and {retry_after} are filled in.";
    optional content_type: Text,
        "The body's type. Default: `application/problem+json`, or plain text for a body that is not JSON.";
    optional headers: Map(&Text),
        "More headers for a rejection, with the body's placeholders.";
    optional quota_headers: List(&Word(QUOTA_HEADERS.names)),
        "Which quota headers to send. Default: `x-ratelimit`.";
    optional header_suffix: Text,
        "Reports the rule apart: `-Tokens` gives X-RateLimit-Limit-Tokens and so on.";
    optional reset: Word(RESET_IS_SECONDS.names),
        "X-RateLimit-Reset as Unix time (default), or as seconds from now.";
    optional retry_after: Word(RETRY_AFTER_IS_DATE.names),
        "Retry-After as seconds (default), or as an HTTP date.";
    optional retry_jitter: Duration,
        "Up to this much is added to Retry-After at random.";
});

object!(RedisFields {
    required cluster: Text,
        "The Envoy cluster that leads to Redis or Valkey.";
    optional username: Text,
        "The ACL user. Needs `password_env`.";
    optional password_env: Text,
        "The variable of the VM's environment that holds the password.";
    optional database: Integer(0, i32::MAX as u64),
        "The database's number. Default: 0.";
    optional timeout: Duration,
        "The longest that a request waits for Redis. Default: `100ms`.";
    optional max_calls: Integer(1, 100_000),
        "The most calls a second from one proxy. Default: 200.";
    optional on_error: Word(ON_ERROR.names),
        "While Redis is down: limit in each proxy (default), allow, or answer 503. While it is only slow, `allow` limits in each proxy too.";
    optional overdraft: Integer(0, 1_000_000),
        "How many requests of one client a proxy may admit before Redis confirms them. Default: 0.";
});
