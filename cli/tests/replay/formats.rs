//! Each format gives the policy the same request, and says what it lacks.

use serde_json::{Value, json};

use crate::run::{Replay, column, one_rule};

pub const COMMON: &str =
    r#"192.0.2.1 - frank [29/Jan/2025:01:00:13 +0100] "POST /a/b?q=x%20y HTTP/1.0" 401 575"#;
pub const COMBINED: &str = r#"192.0.2.1 - - [28/Jan/2025:19:00:13 -0500] "POST /a/b?q=x%20y HTTP/1.1" 401 - "-" "say \"hi\" \x41""#;
pub const VHOST: &str = r#"shop.example:443 192.0.2.1 - - [29/Jan/2025:00:00:13 +0000] "POST /a/b?q=x%20y HTTP/2.0" 401 5 "-" "say \x22hi\x22 A""#;
pub const ENVOY: &str = r#"[2025-01-29T00:00:13.000Z] "POST /a/b?q=x%20y HTTP/2" 401 - 154 0 226 100 "198.51.100.9, 192.0.2.1" "say "hi" A" "cc21d9b0" "shop.example" "10.0.2.1:80""#;
pub const ISTIO: &str = r#"[2025-01-29T00:00:13.000Z] "POST /a/b?q=x%20y HTTP/1.1" 401 - via_upstream - "-" 0 135 226 4 "198.51.100.9" "say "hi" A" "cc21d9b0" "shop.example:8000" "10.4.1.2:80" outbound|8000||shop.svc 10.4.1.3:37652 10.0.4.1:8000 192.0.2.1:0 - web"#;
pub const JSON: &str = r#"{"time": 1738108813, "ip": "192.0.2.1", "method": "POST", "host": "shop.example", "path": "/a/b?q=x%20y", "headers": {"User-Agent": "say \"hi\" A"}, "status": 401, "route": "web", "duration": 226, "other": {"a": [1]}}"#;
pub const ISTIO_JSON: &str = r#"{"authority":"shop.example","downstream_remote_address":"192.0.2.1:4000","duration":226,"method":"POST","path":"/a/b?q=x%20y","response_code":401,"route_name":"web","start_time":"2025-01-29T00:00:13Z","user_agent":"say \"hi\" A","x_forwarded_for":null}"#;
pub const TRAEFIK: &str = r#"192.0.2.1 - - [29/Jan/2025:00:00:13 +0000] "POST /a/b?q=x%20y HTTP/1.1" 401 5 "-" "say \"hi\" A" 7 "shop@docker" "http://10.0.2.1:80" 226ms"#;
pub const TRAEFIK_JSON: &str = r#"{"ClientAddr":"10.0.0.5:4000","ClientHost":"192.0.2.1","DownstreamStatus":401,"Duration":226000000,"OriginStatus":200,"RequestHost":"shop.example","RequestMethod":"POST","RequestPath":"/a/b?q=x%20y","StartUTC":"2025-01-29T00:00:13Z","level":"info","msg":"","request_User-Agent":"say \"hi\" A","time":"2025-01-29T00:00:20Z"}"#;
pub const CADDY: &str = r#"{"level":"info","ts":1738108813.226,"logger":"http.log.access.log0","msg":"handled request","request":{"remote_ip":"10.0.0.5","remote_port":"4000","client_ip":"192.0.2.1","method":"POST","host":"shop.example","uri":"/a/b?q=x%20y","headers":{"User-Agent":["say \"hi\" A"],"Authorization":["REDACTED"]},"tls":{"resumed":false}},"duration":0.226,"status":401,"resp_headers":{"Server":["Caddy"]}}"#;
pub const ALL: [&str; 10] =
    [COMMON, COMBINED, VHOST, ENVOY, ISTIO, JSON, ISTIO_JSON, TRAEFIK, TRAEFIK_JSON, CADDY];

/// Whether a rule with this match applies to the line.
fn matches(line: &str, conditions: Value) -> bool {
    Replay::new(one_rule(json!({"match": conditions})), line).report()["rules"][0]["matched"] == 1
}

#[test]
fn every_format_gives_the_time_address_method_and_path() {
    let request =
        json!({"ip": "192.0.2.1", "method": "POST", "path": "/a/b", "values": {"query:q": "x y"}});
    let decisions = Replay::new(one_rule(json!({"match": request})), ALL.join("\n")).decisions();
    assert_eq!(decisions.len(), ALL.len());
    assert_eq!(
        decisions[0],
        json!({"line": 1, "allowed": true, "rule": "r", "remaining": 0, "retry_after": null})
    );
    for (line, decision) in (1..).zip(&decisions).skip(1) {
        assert_eq!(
            *decision,
            json!({"line": line, "allowed": false, "rule": "r", "remaining": 0, "retry_after": 47})
        );
    }
}

#[test]
fn formats_give_the_user_agent_host_and_route_where_they_have_them() {
    for line in ALL {
        let agent = json!({"values": {"header:user-agent": "say \"hi\" A"}});
        assert_eq!(matches(line, agent), line != COMMON, "{line}");
        assert_eq!(
            matches(line, json!({"host": "shop.example"})),
            line.contains("shop.example"),
            "{line}"
        );
        assert_eq!(matches(line, json!({"route": "web"})), line.contains("web"), "{line}");
    }
}

#[test]
fn every_format_gives_the_status() {
    for line in ALL {
        let log = format!("{line}\n{}", line.replace(":13", ":14").replace("8813", "8814"));
        for (status, allowed) in [(401, false), (500, true)] {
            let replay = Replay::new(one_rule(json!({"count": {"status": status}})), &log);
            assert_eq!(replay.decisions()[1]["allowed"], allowed, "{line}");
        }
    }
}

#[test]
fn a_request_holds_its_slot_for_its_duration() {
    let policy = one_rule(json!({"limits": [{"limit": 1, "algorithm": "concurrency"}]}));
    for line in [ENVOY, ISTIO, JSON, ISTIO_JSON, TRAEFIK, TRAEFIK_JSON, CADDY] {
        let probe = |time| format!(r#"{{"time": "2025-01-29T00:00:{time}Z", "ip": "192.0.2.1"}}"#);
        let log = [line, &probe("13.225"), &probe("13.226")].join("\n");
        let decisions = Replay::new(&policy, log).decisions();
        assert_eq!(column(&decisions, "allowed"), json!([true, false, true]), "{line}");
    }
}

#[test]
fn a_whole_url_is_a_host_and_a_path() {
    for (target, path) in [("http://shop.example/a?b", "/a"), ("HTTPS://shop.example?b", "/")] {
        let line = COMMON.replace("/a/b?q=x%20y", target);
        assert!(matches(&line, json!({"host": "shop.example", "path": path})), "{line}");
    }
}

#[test]
fn addresses_may_be_ipv6_and_may_have_a_port() {
    for address in ["2001:db8::1", "[2001:db8::1]:443"] {
        for line in [ENVOY, JSON] {
            assert!(matches(&line.replace("192.0.2.1", address), json!({"ip": "2001:db8::1"})));
        }
    }
    assert!(matches(&COMMON.replace("192.0.2.1", "2001:db8::1"), json!({"ip": "2001:db8::1"})));
}

#[test]
fn json_gives_the_time_in_any_of_its_forms() {
    let times = [r#"1738108813.123"#, r#""1738108813.123""#, r#""2025-01-29T01:00:13.123+01:00""#];
    for time in times {
        let report =
            Replay::new(one_rule(json!({})), format!(r#"{{"Time": {time}, "path": "/"}}"#))
                .report();
        assert_eq!(report["from"], "2025-01-29T00:00:13.123Z");
    }
}

#[test]
fn json_may_repeat_a_header_and_give_the_response_headers() {
    let cost = json!({"from": "response_header:x-used", "default": 1});
    let policy =
        one_rule(json!({"key": "header:k", "cost": cost, "limits": {"limit": 10, "window": "1m"}}));
    let log = r#"{"time": 1, "path": "/", "headers": {"k": ["a", 7]}, "response_headers": {"X-Used": 4}}
                 {"time": 2, "path": "/", "headers": {"K": "7"}}
                 {"time": 3, "path": "/", "headers": {"k": "b"}, "response_headers": null}"#;
    assert_eq!(column(&Replay::new(policy, log).decisions(), "remaining"), json!([6, 5, 9]));
}

#[test]
fn lines_that_are_not_requests_are_counted_by_cause() {
    let request = "POST /a/b?q=x%20y HTTP/1.0";
    let cases = [
        ("#Fields: date time".into(), "no known format"),
        ("[2025-01-29 00:00:13.000][1][info][main] starting".into(), "no known format"),
        (COMMON.replace(request, r"\x16\x03\x01"), "no valid HTTP request"),
        (COMMON.replace(request, "-"), "no valid HTTP request"),
        (ISTIO.replace("POST /a/b?q=x%20y HTTP/1.1", "- - -"), "no valid HTTP request"),
        (COMMON.replace("29/Jan", "31/Feb"), "time that cannot be read"),
        (ENVOY.replace(".000Z", ""), "no UTC offset"),
        (r#"{"time": 1738108813250}"#.into(), "must be seconds"),
        (r#"{"ip": "192.0.2.1"}"#.into(), "no \"time\""),
        (r#"{"time": 1, "ip": "192"#.into(), "invalid JSON"),
        (r#"{"time": 1, "host": "web-1", "msg": "ready"}"#.into(), "neither an address nor a path"),
        (CADDY.replace("http.log.access.log0", "http.log.error.log0"), "no \"time\""),
        (
            ISTIO_JSON.replace("\"POST\"", "null").replace("\"/a/b?q=x%20y\"", "null"),
            "no valid HTTP request",
        ),
        (format!("Jan 29 00:00:13 web-1 nginx: {COMMON}"), "no known format"),
        (format!("10.0.0.9 nginx: {COMMON}"), "no known format"),
        (format!("nginx: {COMMON}"), "no known format"),
        (format!("access.log:{COMMON}"), "no known format"),
        (r#"{"time": 1, "headers": 5}"#.into(), "wrong type"),
        (ENVOY[..120].into(), "fields missing"),
        ("x".repeat(3 << 20), "longer than"),
        (format!("{COMMON}\r{COMMON}"), "carriage return"),
    ];
    for (line, cause) in cases {
        let log = [COMMON, &line, "", &line, COMMON].join("\n");
        let report = Replay::new(one_rule(json!({})), log).report();
        let skipped = &report["skipped"][0];
        assert!(skipped["reason"].as_str().unwrap().contains(cause), "{line:.200}: {skipped}");
        assert_eq!([&report["requests"], &skipped["lines"], &skipped["first_line"]], [2, 2, 2]);
    }
}

#[test]
fn a_source_that_the_log_lacks_is_named() {
    let warnings = |rule: Value, log: &str| {
        Replay::new(one_rule(rule), log).report()["rules"][0]["warnings"].to_string()
    };
    let concurrency = json!({"limits": {"limit": 1, "algorithm": "concurrency"}});
    for (rule, source) in [
        (json!({"key": "header:x-api-key"}), "header:x-api-key"),
        (json!({"key": "cookie:id"}), "cookie:id"),
        (json!({"unless": {"values": {"jwt:plan": "pro"}}}), "jwt:plan"),
        (json!({"match": {"host": "a.example"}}), "host"),
        (concurrency, "duration"),
    ] {
        assert!(warnings(rule, COMBINED).contains(source), "{source}");
    }
    assert!(
        warnings(json!({"count": {"status": 401}}), r#"{"time": 1, "path": "/"}"#)
            .contains("status")
    );
    let by_token = json!({"key": "header:authorization"});
    assert!(warnings(by_token, CADDY).contains("header:authorization"));
    for client in ["crawler.example", "unix:", "-"] {
        assert!(warnings(json!({}), &COMMON.replace("192.0.2.1", client)).contains("no ip"));
    }
    let without_address = [ENVOY, &ENVOY.replace("198.51.100.9, 192.0.2.1", "-")].join("\n");
    assert!(warnings(json!({}), &without_address).contains("1 of 2"));
    assert_eq!(warnings(json!({"key": ["ip", "header:user-agent", "path"]}), COMBINED), "[]");
}
