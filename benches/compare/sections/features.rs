//! What each feature costs a policy that uses it.

use serde_json::{Value, json};

use crate::Row;
use crate::common::load::{Reply, Traffic};
use crate::common::support::Config;
use crate::contest::Turn;
use crate::cost::Cost;
use crate::policies::{AMPLE, TIGHT, by_address, daily, one_limit, one_rule, parallel_rules, with};
use crate::rig::one_worker;

pub fn rows() -> Vec<Row> {
    [sources(), matches(), accounting(), responses()].into_iter().flatten().collect()
}

fn rule(changes: Value) -> Cost {
    Cost::allowed(one_rule(changes))
}

fn client() -> Traffic {
    Traffic::clients(1)
}

fn sources() -> Vec<Row> {
    let forwarded = with(by_address(), json!({"client_ip": {"from": "header:x-real-ip"}}));
    let from_claim =
        json!({"limits": {"limit": {"from": "jwt:quota", "default": TIGHT}, "window": "1d"}});
    let template =
        |key| rule(json!({"match": {"path": ["/orders/{id}", "/api/{id}"]}, "key": key}));
    vec![
        rule(json!({"key": ["method", "host", "path"]})).row("key: method, host and path"),
        rule(json!({"key": "query:key"}))
            .traffic(client().path("/api/items?page=2&key=k%201"))
            .row("key: query"),
        rule(json!({"key": "cookie:id"}))
            .traffic(client().header("cookie", "theme=dark; id=1"))
            .row("key: cookie"),
        template("param:id").row("key: param"),
        template("pattern").row("key: pattern"),
        Cost { config: named_route(), ..rule(json!({"key": "route"})) }.row("key: route"),
        Cost { config: verified_claims(), ..rule(json!({"key": "jwt:sub"})) }.row("key: jwt"),
        Cost { config: mesh_peer(), ..rule(json!({"key": "principal"})) }.row("key: principal"),
        rule(json!({"key": "property:request/protocol"})).row("key: property"),
        Cost::allowed(forwarded)
            .traffic(client().header("x-real-ip", "{address}"))
            .row("address from a header"),
        Cost { config: verified_claims(), ..rule(from_claim) }.row("limit from a claim"),
    ]
}

fn matches() -> Vec<Row> {
    let several = json!({"method": "GET", "host": "*.example", "path_prefix": "/api"});
    let plan = json!({"match": {"values": {"header:x-plan": "pro"}}, "limits": daily(AMPLE)});
    let exempt = with(one_rule(json!({})), json!({"exempt": {"path": "/api/items"}}));
    vec![
        rule(json!({"match": several, "unless": {"path": "/api/health"}})).row("match and unless"),
        rule(json!({"match": {"path_regex": "/api/[a-z]+(/[0-9]+)?"}})).row("path_regex"),
        rule(json!({"match": {"path_prefix": "/api"}}))
            .traffic(client().path("//x/../%61pi/items/"))
            .row("path not in normal form"),
        Cost::allowed(exempt).reply(Reply::UNLIMITED).row("exempt"),
        rule(json!({"limits": daily(TIGHT), "overrides": plan}))
            .traffic(client().header("x-plan", "pro"))
            .row("override"),
        Cost::allowed(json!({"rules": parallel_rules(2, json!({}))})).row("two rules apply"),
    ]
}

fn accounting() -> Vec<Row> {
    let cost = |source| rule(json!({"cost": {"from": source, "default": 1}}));
    let ban =
        |limit| json!({"limits": daily(limit), "ban": {"after": 10, "within": "1m", "for": "12h"}});
    let shadow = rule(json!({"mode": "shadow", "limits": daily(TIGHT)})).reply(Reply::UNLIMITED);
    let jitter = rule(json!({"jitter": {"fraction": 0.1, "max_delay": "2ms"}}));
    let paced = json!({"algorithm": "token_bucket", "limit": 10_000, "window": "1s", "burst": 10, "max_delay": "1s"});
    let held =
        |cost| Cost { stat: Some("delayed"), long_turn: Some(Turn::milliseconds(20, 100)), ..cost };
    vec![
        cost("header:x-cost").traffic(client().header("x-cost", "3")).row("cost from the request"),
        Cost { config: named_route(), ..cost("response_header:x-cost") }
            .row("cost from the response"),
        rule(json!({"count": {"status": 200}})).row("count by status, kept"),
        rule(json!({"count": {"status": 401}})).row("count by status, given back"),
        rule(ban(AMPLE)).row("ban, allowed"),
        Cost { stat: Some("banned"), ..Cost::rejected(one_rule(ban(TIGHT))) }.row("ban, banned"),
        Cost { stat: Some("would_reject"), ..shadow }.row("shadow, over its limit"),
        held(jitter).row("jitter on a tenth"),
        held(Cost::allowed(one_limit(paced)).reply(Reply::allowed(10_000)))
            .row("every request held"),
    ]
}

fn responses() -> Vec<Row> {
    let custom = json!({
        "body": "<p>{rule} allows {limit}. Try again in {retry_after} s.</p>",
        "content_type": "text/html",
        "headers": {"x-rule": "{rule}"},
        "retry_after": "date",
        "retry_jitter": "5s",
    });
    vec![
        rule(json!({"response": {"quota_headers": ["x-ratelimit", "ietf"]}}))
            .row("IETF headers too"),
        rule(json!({"response": {"quota_headers": []}}))
            .reply(Reply::UNLIMITED)
            .row("no quota headers"),
        Cost::rejected(one_rule(json!({"limits": daily(TIGHT), "response": custom})))
            .row("custom rejection"),
    ]
}

/// A route with a name, whose responses state a cost.
fn named_route() -> Config {
    one_worker().route(json!({
        "name": "items",
        "match": {"prefix": "/"},
        "direct_response": {"status": 200},
        "response_headers_to_add": [{"header": {"key": "x-cost", "value": "3"}}],
    }))
}

/// Claims where `jwt_authn` leaves them. Checking a signature would drown the difference in noise.
fn verified_claims() -> Config {
    let claims =
        json!({"payload": {"iss": "https://login.example", "sub": "user-1", "quota": AMPLE}});
    one_worker().filter(json!({
        "name": "claims",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.set_metadata.v3.Config",
            "metadata": [{"metadata_namespace": "envoy.filters.http.jwt_authn", "value": claims}],
        },
    }))
}

/// The peer's identity where an Istio waypoint leaves it.
fn mesh_peer() -> Config {
    one_worker().filter(json!({
        "name": "peer",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.filters.http.set_filter_state.v3.Config",
            "on_request_headers": [{
                "object_key": "io.istio.peer_principal",
                "factory_key": "envoy.string",
                "format_string": {"text_format_source": {"inline_string": "spiffe://cluster.local/ns/shop/sa/web"}},
            }],
        },
    }))
}
