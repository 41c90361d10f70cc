//! Logs of a server behind a balancer.

use serde_json::{Value, json};

use crate::formats::{CADDY, COMBINED, TRAEFIK_JSON};
use crate::run::{Replay, column, one_rule};

fn nginx_main(list: &str) -> String {
    format!("{} \"{list}\"", COMBINED.replace("192.0.2.1", "10.0.0.5"))
}

fn list_first(list: &str) -> String {
    COMBINED.replace("192.0.2.1", list)
}

fn traefik(list: &str) -> String {
    TRAEFIK_JSON.replace("192.0.2.1", list)
}

fn caddy(list: &str) -> String {
    let header = format!("\"X-Forwarded-For\":[\"{list}\"],\"User-Agent\"");
    CADDY.replace("192.0.2.1", "10.0.0.5").replace("\"User-Agent\"", &header)
}

fn notes(policy: Value, log: &str) -> String {
    Replay::new(policy, log).report()["warnings"].to_string()
}

#[test]
fn client_ip_reads_the_logged_header_and_a_note_offers_it() {
    let one_hop = ["192.0.2.1", "2001:db8::7", "203.0.113.9, 192.0.2.1"];
    let two_hops = ["192.0.2.1, 10.0.0.5", "2001:db8::7,10.0.0.5", "unknown, 192.0.2.1, 10.0.0.5"];
    for (log, hops) in [
        (one_hop.map(nginx_main), 1),
        (two_hops.map(nginx_main).map(|line| line.replacen("10.0.0.5", "10.0.0.6", 1)), 2),
        (one_hop.map(caddy), 1),
        (two_hops.map(list_first), 2),
        (two_hops.map(|list| format!("shop.example:80 {}", list_first(list))), 2),
        (two_hops.map(traefik), 2),
    ] {
        let (log, mut policy) = (log.join("\n"), one_rule(json!({})));
        let allowed = |policy: &Value| column(&Replay::new(policy, &log).decisions(), "allowed");
        assert_eq!(allowed(&policy), json!([true, false, false]), "{log}");
        assert!(notes(policy.clone(), &log).contains("forwarded addresses for 3 of 3"), "{log}");

        policy["client_ip"] = json!({"from": "header:x-forwarded-for", "hops": hops});
        assert_eq!(allowed(&policy), json!([true, true, false]), "{log}");
        assert_eq!(notes(policy, &log), "[]");
    }
}

#[test]
fn there_is_no_note_when_the_header_would_change_nothing() {
    for last_field in ["-", "shop.example", "0.226", "10.0.0.5"] {
        assert_eq!(notes(one_rule(json!({})), &nginx_main(last_field)), "[]", "{last_field}");
    }
    assert_eq!(notes(one_rule(json!({"key": []})), &nginx_main("192.0.2.1")), "[]");
}
