use serde_json::json;
use tidegate::algorithm::Window;
use tidegate::policy::Policy;

use crate::{compile, get, one_rule, plan, rule};

fn problems(text: impl AsRef<[u8]>) -> Vec<String> {
    let problems = Policy::from_json(text.as_ref(), None).err().unwrap_or_default();
    problems.iter().map(ToString::to_string).collect()
}

#[test]
fn each_mistake_in_a_rule_is_one_problem_with_its_place() {
    let limit = |field: &str, value| json!({"limits": {"limit": 5, "window": "1m", field: value}});
    for (fields, expected) in [
        (json!({"mach": {}}), "rules[0].mach: unknown field; did you mean `match`?"),
        (json!({"limits": [{"limit": 1, "windw": 1}]}), "limits[0].windw: unknown field"),
        (limit("burst", json!(9)), "burst: fixed_window ignores"),
        (limit("window", json!("1M")), "minutes or months"),
        (limit("window", json!("2 months")), "no fixed length"),
        (limit("limit", json!(1.5)), "a whole number"),
        (limit("limit", json!({"from": "header:q", "default": 1})), "choose its own limit"),
        (limit("algorithm", json!("leaky_bucket")), "needs a `max_delay`"),
        (
            json!({"limits": {"limit": 1, "window": "month", "align": "staggered"}}),
            "calendar month",
        ),
        (
            json!({"limits": [{"limit": 1, "window": 60}, {"limit": 2, "window": "1m"}]}),
            "earlier limit",
        ),
        (
            json!({"limits": {"limit": 1, "algorithm": "concurrency"}, "cost": 2}),
            "ignores this field",
        ),
        (json!({"cost": 11}), "never fits"),
        (
            json!({"overrides": [{"match": {"path": "/a"}, "cost": 11}]}),
            "overrides[0].cost: a cost of 11",
        ),
        (json!({"key": "param:id"}), "has the parameter {id}"),
        (json!({"key": "pattern"}), "has none"),
        (json!({"key": "heder:a"}), "did you mean `header`?"),
        (json!({"match": {"path": "login"}}), "starts with a slash"),
        (json!({"match": {"path": "/a?b"}}), "without their query"),
        (json!({"match": {"path": "/a/*"}}), "no wildcard"),
        (json!({"match": {"method": []}}), "an empty list"),
        (json!({"match": {"path_regex": "/a)|(b"}}), "not a usable regex"),
        (json!({"match": {"ip": "192.0.2.0/33"}}), "CIDR range"),
        (json!({"scope": "fleet"}), "needs Redis"),
        (json!({"name": "a\nb"}), "control character"),
        (json!({"ban": {"after": 0, "within": 1, "for": 1}}), "from 1 to 1000"),
        (json!({"response": {"status": 200}}), "from 400 to 599"),
        (json!({"response": {"headers": {"a": "b\r\nc: d"}}}), "one line"),
    ] {
        let found = problems(json!({"rules": [rule(fields)]}).to_string());
        assert!(found.len() == 1 && found[0].contains(expected), "{expected}: {found:?}");
    }
}

#[test]
fn mistakes_outside_rules_name_their_cause() {
    for (text, expected) in [
        (" ", "is empty"),
        ("\n\x0b\n\x05rules\x12\x02\x32\0", "protobuf Struct"),
        (r#"{"rules": [], "rules": []}"#, "given twice"),
        (r#"{"rules": [], "max_memory": "64M"}"#, "full unit"),
        (r#"{"rules": [], "exempt": {}}"#, "empty match"),
        (r#"{"rules": [], "redis": {"cluster": "r"}}"#, "`name` is required"),
        (
            r#"{"rules": [], "name": "a", "redis": {"cluster": "r", "username": "u"}}"#,
            "password_env",
        ),
        (
            r#"{"rules": [], "name": "a", "redis": {"cluster": "r", "max_calls": 5}}"#,
            "raise `timeout` or `max_calls`",
        ),
    ] {
        let found = problems(text);
        assert!(found.len() == 1 && found[0].contains(expected), "{expected}: {found:?}");
    }
}

#[test]
fn all_problems_come_at_once() {
    let rules = [rule(json!({"key": "x", "cost": -1})), rule(json!({}))];
    assert_eq!(problems(json!({"rules": rules, "mode": "loud"}).to_string()).len(), 4);
}

#[test]
fn a_policy_as_people_save_it_is_the_clean_one() {
    let saved = "\u{feff}{\r\n\"$schema\": \"s\", \"max_memory\": \"64Mi\", \"rules\": {\"name\": \"r\",\r\n\
                 \"limits\": {\"limit\": 10.0, \"window\": \"Minute\", \"algorithm\": \"Fixed-Window\"}}}\r\n";
    let saved = Policy::from_json(saved.as_bytes(), None).unwrap();
    assert_eq!(saved.max_memory, 64 << 20);
    let [saved, clean] =
        [saved, one_rule(json!({}))].map(|it| plan(&it, &get("/")).charges.remove(0));
    assert_eq!((saved.client, saved.limits), (clean.client, clean.limits));
}

#[test]
fn windows_have_many_spellings() {
    for (text, span) in [
        ("500ms", 500),
        ("0.5", 500),
        ("90 seconds", 90_000),
        ("1H", 3_600_000),
        ("day", 86_400_000),
    ] {
        let policy = one_rule(json!({"limits": {"limit": 1, "window": text}}));
        assert_eq!(
            plan(&policy, &get("/")).charges[0].limits[0].window(),
            Window::Span(tidegate::time::Millis(span))
        );
    }
}

#[test]
fn the_reference_has_a_valid_example_and_every_field() {
    let page = include_str!("../../docs/policy.md");
    let example = page.split("```").nth(1).unwrap().strip_prefix("json").unwrap();
    assert_eq!(compile(&serde_json::from_str(example).unwrap()).rules.len(), 2);
    let schema = tidegate::policy::inspect::schema();
    for object in schema["$defs"].as_object().unwrap().values().chain([&schema]) {
        for name in object["properties"].as_object().unwrap().keys() {
            assert!(
                page.contains(&format!("`{name}`")) || page.contains(&format!("\"{name}\"")),
                "{name}"
            );
        }
    }
}
