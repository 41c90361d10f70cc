//! The filters that Tidegate is set beside.

use std::env;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::common::support::{cluster, root, wasm_filter};

/// The floor module, with one of its three configurations.
pub fn floor(mode: &str) -> Result<Value> {
    let target = env::var_os("CARGO_TARGET_DIR").map_or("target".into(), PathBuf::from);
    let module = root().join(target).join("floor.wasm");
    ensure!(module.is_file(), "{} is missing: run `tools/build-module floor`", module.display());
    Ok(wasm_filter("floor", &module, mode))
}

/// Envoy's `local_ratelimit`, with a bucket of `limit` a day for each `x-api-key`.
pub fn native(limit: u64) -> Value {
    let bucket = |tokens| json!({"max_tokens": tokens, "tokens_per_fill": tokens, "fill_interval": "86400s"});
    let always = json!({"default_value": {"numerator": 100}});
    json!({
        "name": "native",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.local_ratelimit.v3.LocalRateLimit",
            "stat_prefix": "native",
            "filter_enabled": always,
            "filter_enforced": always,
            "enable_x_ratelimit_headers": "DRAFT_VERSION_03",
            // Another limit, so that a request which misses its own bucket shows in the reply.
            "token_bucket": bucket(limit + 1),
            "always_consume_default_token_bucket": false,
            "max_dynamic_descriptors": 2_000_000,
            "rate_limits": by_api_key(),
            "descriptors": [{"entries": [{"key": "client"}], "token_bucket": bucket(limit)}],
        },
    })
}

/// Envoy's `ratelimit`, calling the cluster `responder`. A failed call fails the request.
pub fn rate_limit_service() -> Value {
    json!({
        "name": "service",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit",
            "domain": "shop",
            "timeout": "10s",
            "failure_mode_deny": true,
            "rate_limits": by_api_key(),
            "rate_limit_service": {
                "transport_api_version": "V3",
                "grpc_service": {"envoy_grpc": {"cluster_name": "responder"}},
            },
        },
    })
}

fn by_api_key() -> Value {
    json!([{"actions": [{"request_headers": {"header_name": "x-api-key", "descriptor_key": "client"}}]}])
}

pub fn http2_cluster(name: &str, port: u16) -> Value {
    let mut cluster = cluster(name, port);
    cluster["typed_extension_protocol_options"] = json!({
        "envoy.extensions.upstreams.http.v3.HttpProtocolOptions": {
            "@type": "type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions",
            "explicit_http_config": {"http2_protocol_options": {}},
        },
    });
    cluster
}

/// The module in `BENCH_OTHER`, if any, with the configuration that makes it allow or reject.
pub fn other(rejecting: bool) -> Result<Option<Value>> {
    let Some(module) = env::var_os("BENCH_OTHER").filter(|module| !module.is_empty()) else {
        return Ok(None);
    };
    let module = path::absolute(module)?;
    ensure!(module.is_file(), "BENCH_OTHER names {}, which is not a file", module.display());
    let configuration = if rejecting {
        env::var("BENCH_OTHER_REJECT").ok()
    } else {
        Some(
            env::var("BENCH_OTHER_ALLOW")
                .context("BENCH_OTHER needs a configuration in BENCH_OTHER_ALLOW")?,
        )
    };
    Ok(configuration.map(|configuration| wasm_filter("other", &module, configuration)))
}
