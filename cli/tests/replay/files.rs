//! Files as people really have them: several, compressed, out of order, saved on Windows.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::formats::{ALL, COMMON};
use crate::run::{Replay, column, one_rule, request};

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn at(times: &[u64]) -> String {
    times.iter().map(|&time| request(time, "192.0.2.1", json!({}))).collect()
}

#[test]
fn a_log_reads_the_same_however_it_is_saved() {
    let policy = one_rule(json!({"key": ["ip", "route", "header:user-agent"]}));
    let clean = ALL.join("\n") + "\n";
    let expected = Replay::new(&policy, &clean).report();
    assert_eq!(expected["requests"], ALL.len());
    let (start, end) = clean.split_at(100);
    for saved in [
        format!("\u{feff}{clean}").into_bytes(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', " \t\n\n  ").into(),
        clean.trim_end().into(),
        gzip(&clean),
        [gzip(start), gzip(end)].concat(),
    ] {
        let replay = Replay::new(&policy, &saved);
        assert_eq!(replay.report(), expected);
        assert_eq!(replay.decisions_for(&["-"]), replay.decisions());
    }
}

#[test]
fn a_policy_reads_the_same_however_it_is_saved() {
    let log = at(&[0, 1, 2]);
    let json = "{\n\t\"rules\": [{\"name\": \"no\", \"limits\": [{\"limit\": 2, \"window\": \"1m\"}]}]\n}\n";
    let yaml = "# Two a minute\n---\nrules:\n  - name: no\n    limits: {limit: 2.0, window: 1m}\n";
    let expected = Replay::new(json, &log).report();
    assert_eq!(expected["rejected"], 1);
    for clean in [json, yaml] {
        for saved in [clean.into(), format!("\u{feff}{clean}"), clean.replace('\n', "\r\n")] {
            assert_eq!(Replay::new(&saved, &log).report(), expected, "{saved}");
        }
    }
}

#[test]
fn a_bad_policy_is_refused_with_its_file_and_place() {
    for (policy, words) in [
        ("{\"rules\": [],\n\"rules\": []}", &["duplicate", "rules", "line 2"][..]),
        ("name: a\nrules: []\nname: b\n", &["duplicate", "name", "line 3"]),
        ("{\"rules\": [\n}", &["bracket", "line 1"]),
        ("rules: [{name: a, limts: []}]", &["rules[0]", "limts"]),
        ("rules: []\n---\nrules: []\n", &["2 YAML documents"]),
        ("\n", &["empty"]),
    ] {
        let error = Replay::new(policy, COMMON).error(&["log"]);
        assert!(error.starts_with("error: policy: "), "{error}");
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

#[test]
fn requests_go_in_time_order_and_ties_in_file_order() {
    let replay =
        Replay::new(one_rule(json!({})), at(&[5, 1, 5])).file("older.gz", gzip(&at(&[5, 0])));
    let decisions = replay.decisions_for(&["log", "older.gz"]);
    assert_eq!(column(&decisions, "file"), json!(["older.gz", "log", "log", "log", "older.gz"]));
    assert_eq!(column(&decisions, "line"), json!([2, 2, 1, 3, 1]));
    assert_eq!(column(&decisions, "allowed"), json!([true, false, false, false, false]));
    assert_eq!(replay.report()["out_of_order"], 1);

    let within_a_millisecond =
        "{\"time\": 1.0007, \"path\": \"/\"}\n{\"time\": 1.0002, \"path\": \"/\"}";
    let decisions = Replay::new(one_rule(json!({})), within_a_millisecond).decisions();
    assert_eq!(column(&decisions, "line"), json!([2, 1]));
}

#[test]
fn a_log_too_large_to_sort_in_memory_gives_the_same_report() {
    // Long keys, so that few lines are enough to need the temporary file.
    let line = |index: u64| {
        let key = format!("{}{}", index % 3, "k".repeat(10_000));
        format!(
            "{{\"time\": {}, \"path\": \"/\", \"headers\": {{\"k\": \"{key}\"}}}}\n",
            index * 7 % 3_000
        )
    };
    let replay =
        Replay::new(one_rule(json!({"key": "header:k"})), (0..3_000).map(line).collect::<String>());
    let rule = &replay.report()["rules"][0];
    assert_eq!(rule["rejected"], 3_000 - 3 * 50);
    assert_eq!(column(rule["hit_hardest"].as_array().unwrap(), "rejected"), json!([950, 950, 950]));

    let output = replay.command(&["log"]).env("TMPDIR", "absent").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("set TMPDIR"));
}

#[test]
fn a_file_with_no_request_is_an_error_that_names_the_formats() {
    let utf16: Vec<u8> = COMMON.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [&b""[..], b"\n\n", b"time,ip\n1,192.0.2.1\n", &utf16] {
        let error =
            Replay::new(one_rule(json!({})), COMMON).file("odd", contents).error(&["log", "odd"]);
        let words = ["odd", "Combined", "Envoy", "Istio", "JSON Lines", "UTF-8"];
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }
}

#[test]
fn a_log_with_no_address_or_path_is_an_error_that_says_so() {
    let application = "starting\n{\"time\": 1, \"msg\": \"ready\"}\n{\"time\": 2, \"status\": 200}";
    let tunnels =
        r#"[2025-01-29T00:00:13.000Z] "CONNECT - HTTP/1.1" 200 - 1 2 3 4 "-" "-" "-" "a:443" "-""#;
    for log in [application, tunnels] {
        let error = Replay::new(one_rule(json!({})), log).error(&["log"]);
        assert!(error.contains("neither an address nor a path"), "{error}");
    }
}

#[test]
fn files_that_cannot_be_used_are_named() {
    let whole = gzip(&at(&[0; 500]));
    let replay =
        Replay::new(one_rule(json!({})), COMMON).file("cut.gz", &whole[..whole.len() - 12]);
    for (arguments, words) in [
        (&["absent.log"][..], "absent.log: "),
        (&["cut.gz"], "cut.gz: cannot read line"),
        (&["-", "-"], "only once"),
        (&["log", "--html", "./log"], "overwrite log"),
        (&["log", "--html", "absent/page.html"], "cannot write absent/page.html"),
    ] {
        let error = replay.error(arguments);
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn a_closed_pipe_ends_the_tool_quietly() {
    let replay = Replay::new(one_rule(json!({})), at(&[0; 10_000]));
    let mut command = replay.command(&["log", "--decisions"]);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.code() == Some(141) && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn a_closed_pipe_does_not_turn_a_failed_check_into_success() {
    let folder = Replay::new(one_rule(json!({})), "").file("wrong", "rules: 7");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_tidegate"));
    command.current_dir(&folder.0).args(["check", "policy", "wrong"]).stdout(writer);
    let output = command.output().unwrap();
    assert!(!output.status.success(), "{output:?}");
}
