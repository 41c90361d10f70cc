//! Text from a log, a policy or a file's name stays text.

use serde_json::json;

use crate::run::{Replay, one_rule, request};

const HOSTILE: &str = "<script>alert('x')</script>\"&amp;\u{1b}[2J\u{9b}\u{7}\r\n\u{202e}\u{7f}end";

fn hostile_replay() -> Replay {
    let line = request(0, "192.0.2.1", json!({"headers": {"k": HOSTILE}}));
    Replay::new(one_rule(json!({"key": "header:k"})), line.repeat(2))
}

#[track_caller]
fn assert_inert(output: &str) {
    let steers =
        |character: char| character != '\n' && character.is_control() || character == '\u{202e}';
    assert!(!output.contains(steers), "{output:?}");
}

#[test]
fn a_key_cannot_steer_the_terminal() {
    let replay = hostile_replay();
    let text = replay.stdout(&["log"]);
    assert_inert(&text);
    assert!(text.lines().any(|line| line.contains("<script>") && line.contains("end")), "{text}");
    assert_inert(&replay.stdout(&["log", "--json"]));
}

#[test]
fn a_key_cannot_become_markup() {
    let page = hostile_replay().page();
    assert_inert(&page);
    assert!(page.contains("&#60;script&#62;alert(") && page.contains("&#38;amp;"), "{page}");
    assert!(!page.contains("<script"));
}

#[test]
fn the_name_of_a_file_stays_text() {
    let name = "<img src=x>\u{1b}[2J\u{9b}";
    let replay = hostile_replay().file(name, request(0, "192.0.2.1", json!({})) + "junk");
    assert_inert(&replay.stdout(&[name, "--html", "page.html"]));
    assert_inert(&replay.stdout(&[name, "log", "--decisions"]));
    assert_inert(&replay.error(&[&name[1..]]));
    let page = std::fs::read_to_string(replay.0.path().join("page.html")).unwrap();
    assert!(page.contains("&#60;img") && !page.contains("<img"));
}

#[test]
fn the_page_needs_nothing_from_outside() {
    let page = hostile_replay().page();
    assert_eq!(page.matches("<svg").count(), 2);
    for reference in ["src=", "href=", "url(", "@import"] {
        assert!(!page.contains(reference), "{reference}");
    }
}
