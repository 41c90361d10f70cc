//! The fields of each object in a policy, required ones first, and the words that a field may hold.

pub const POLICY: [&str; 10] = [
    "rules",
    "name",
    "exempt",
    "client_ip",
    "jwt_payload",
    "response",
    "mode",
    "max_memory",
    "redis",
    "$schema",
];
pub const RULE: [&str; 14] = [
    "name",
    "limits",
    "match",
    "unless",
    "key",
    "on_missing_key",
    "overrides",
    "cost",
    "count",
    "ban",
    "jitter",
    "scope",
    "mode",
    "response",
];
pub const MATCH: [&str; 8] =
    ["path", "path_prefix", "path_regex", "method", "host", "route", "ip", "values"];
pub const CONDITION: [&str; 3] = ["prefix", "regex", "present"];
pub const OVERRIDE: [&str; 3] = ["match", "limits", "cost"];
pub const LIMIT: [&str; 6] = ["limit", "window", "algorithm", "align", "burst", "max_delay"];
pub const SOURCED_LIMIT: [&str; 2] = ["from", "default"];
pub const SOURCED_COST: [&str; 2] = ["from", "default"];
pub const COUNT: [&str; 1] = ["status"];
pub const BAN: [&str; 3] = ["after", "within", "for"];
pub const JITTER: [&str; 2] = ["fraction", "max_delay"];
pub const CLIENT_IP: [&str; 4] = ["from", "hops", "ipv4_prefix", "ipv6_prefix"];
pub const RESPONSE: [&str; 9] = [
    "status",
    "body",
    "content_type",
    "headers",
    "quota_headers",
    "header_suffix",
    "reset",
    "retry_after",
    "retry_jitter",
];
pub const REDIS: [&str; 8] = [
    "cluster",
    "username",
    "password_env",
    "database",
    "timeout",
    "max_calls",
    "on_error",
    "overdraft",
];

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
