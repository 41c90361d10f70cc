//! Seeded damage to lines of every format: each is a request or is counted, and none is fatal.

use serde_json::json;

use crate::formats::ALL;
use crate::run::Replay;

const FRAGMENTS: [&[u8]; 22] = [
    b"\"",
    b"\" \"",
    b"\\",
    b"\\x",
    b"\\u",
    b" ",
    b"[",
    b"]",
    b"{",
    b"}",
    b":",
    b",",
    b"-",
    b"%",
    b"\0",
    b"\xff",
    b"\xe2\x80",
    b"99999999999999999999",
    b"e308",
    b"null",
    b"http://",
    b"[[[[[[[[",
];

fn damage(random: &mut fastrand::Rng, line: &mut Vec<u8>) {
    let start = random.usize(..=line.len());
    let end = (start + random.usize(..8)).min(line.len());
    let other = ALL[random.usize(..ALL.len())].as_bytes();
    match random.u8(..6) {
        0 => line.truncate(start),
        1 => _ = line.drain(start..end),
        2 => _ = line.splice(start.., other[random.usize(..other.len())..].iter().copied()),
        3 => line[start..end]
            .iter_mut()
            .filter(|byte| byte.is_ascii_digit())
            .for_each(|digit| *digit = random.u8(b'0'..=b'9')),
        _ => {
            _ = line.splice(start..end, FRAGMENTS[random.usize(..FRAGMENTS.len())].iter().copied())
        }
    }
}

#[test]
fn damaged_lines_are_requests_or_are_counted() {
    let sources = ["ip", "host", "path", "route", "query:q", "header:user-agent", "header:referer"];
    let policy = json!({"rules": [
        {"name": "all", "key": sources, "count": {"status": "4xx"}, "limits": {"limit": 2, "window": "month"}},
        {"name": "slots", "limits": {"limit": 50, "algorithm": "concurrency"}},
    ]});
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let lines: Vec<Vec<u8>> = (0..10_000)
            .map(|index| {
                let mut line = ALL[index % ALL.len()].as_bytes().to_vec();
                (0..random.u8(1..4)).for_each(|_| damage(&mut random, &mut line));
                line
            })
            .filter(|line| !line.trim_ascii().is_empty())
            .collect();
        let replay = Replay::new(&policy, lines.join(&b'\n'));
        let report = replay.report();
        let requests = report["requests"].as_u64().unwrap();
        let causes = report["skipped"].as_array().unwrap();
        let skipped: u64 = causes.iter().map(|cause| cause["lines"].as_u64().unwrap()).sum();
        assert_eq!(requests + skipped, lines.len() as u64, "seed {seed}");
        assert!(
            requests > 1_000 && causes.len() >= 6,
            "seed {seed} reached too little: {causes:?}"
        );
        assert!(replay.page().ends_with("</html>\n"));
    }
}
