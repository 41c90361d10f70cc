//! A server's log reads the same inside a container's.

use serde_json::{Value, json};

use crate::formats::{ALL, COMBINED, COMMON};
use crate::run::{Replay, column, one_rule};

/// Not the time of any request.
const TIME: &str = "2025-03-01T10:00:01.120000000Z";

fn report(log: &str) -> Value {
    let key = ["ip", "host", "method", "path", "header:user-agent"];
    Replay::new(one_rule(json!({"key": key})), log).report()
}

fn docker(stream: &str, text: &str) -> String {
    format!("{}\n", json!({"log": text, "stream": stream, "time": TIME}))
}

#[test]
fn every_format_is_read_inside_every_wrapper() {
    let lines = [&["[notice] 1#1: start worker processes", ""][..], &ALL].concat();
    let expected = report(&lines.join("\n"));
    assert_eq!(expected["requests"], ALL.len());
    for prefix in [
        format!("{TIME} stdout F "),
        "2025-03-01T11:00:01.120000000+01:00 stderr F ".into(),
        format!("{TIME} "),
        "[pod/web-7d4b9-x2x/istio-proxy] ".into(),
        format!("[pod/web-7d4b9-x2x/nginx] {TIME} "),
        "web-1  | ".into(),
        format!("shop_web_1 | {TIME} "),
    ] {
        let log: String = lines.iter().map(|line| format!("{prefix}{line}\n")).collect();
        assert_eq!(report(&log), expected, "{prefix}");
    }
    // A container with a terminal ends its lines in CRLF.
    for ending in ["\n", "\r\n"] {
        let log: String =
            lines.iter().map(|line| docker("stdout", &format!("{line}{ending}"))).collect();
        assert_eq!(report(&log), expected);
    }
}

#[test]
fn a_line_may_be_split_anywhere_and_the_other_stream_may_come_between() {
    let (mut cri, mut json_file) = (String::new(), String::new());
    for at in 1..COMBINED.len() {
        let (start, end) = COMBINED.split_at(at);
        cri += &format!("{TIME} stdout P {start}\n{TIME} stderr F oops\n{TIME} stdout F {end}\n");
        json_file += &docker("stdout", start);
        json_file += &docker("stderr", "oops\n");
        json_file += &docker("stdout", &format!("{end}\n"));
    }
    for log in [cri, json_file] {
        let report = report(&log);
        assert_eq!(report["requests"], COMBINED.len() - 1);
        assert_eq!(report["rules"][0]["clients"], 1);
        assert_eq!(report["skipped"][0]["lines"], COMBINED.len() - 1);
    }
}

#[test]
fn a_split_line_that_never_ends_or_grows_too_long_is_counted() {
    let part = format!("{TIME} stdout P {}\n", "x".repeat(16 << 10));
    let log = format!(
        "{}{TIME} stdout F x\n{TIME} stdout F {COMMON}\n{TIME} stdout P {COMMON}\n",
        part.repeat(70)
    );
    let report = report(&log);
    let skipped = report["skipped"].as_array().unwrap();
    assert_eq!((&report["requests"], column(skipped, "lines")), (&json!(1), json!([1, 1])));
    let reasons = column(skipped, "reason").to_string();
    assert!(reasons.contains("longer than") && reasons.contains("last part"), "{reasons}");
}
