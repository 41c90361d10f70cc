//! The stored format and the hashes, pinned. Counters outlive a new build, so every later release
//! must open each `format-*.txt` as it stands: a new format gets a new file beside it.

use serde_json::{Value, json};
use tidegate::digest::Digest;
use tidegate::fleet::wire::{self, Receipt};
use tidegate::fleet::{Operation, Verb};
use tidegate::request::MemoryRequest;
use tidegate::store::Key;
use tidegate::time::{RedisTime, Timestamp};

use crate::proxy::*;
use crate::store::Store;
use crate::test;

/// A key and its value on each line, in hexadecimal.
const FORMAT_1: &str = include_str!("format-1.txt");
const FORMAT_2: &str = include_str!("format-2.txt");

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unhex(text: &str) -> Vec<u8> {
    (0..text.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&text[at..at + 2], 16).unwrap())
        .collect()
}

/// A rule for each kind of entry, with amounts that need more than 32 bits.
fn every_kind() -> Value {
    const GIGA: u64 = 1_000_000_000;
    let large = |algorithm, window: &str| limit(algorithm, 50 * GIGA, window);
    let aligned = |align| with(large("fixed_window", "1d"), json!({"align": align}));
    let dear = json!({"cost": 5 * GIGA});
    let rules = [
        ("clock", large("fixed_window", "1h"), &dear),
        ("first", aligned("first_request"), &dear),
        ("staggered", aligned("staggered"), &dear),
        ("month", large("fixed_window", "month"), &dear),
        ("log", limit("sliding_log", 10, "1m"), &json!({})),
        ("merged", large("sliding_log", "1d"), &dear),
        ("counter", large("sliding_counter", "1m"), &dear),
        ("token", large("token_bucket", "366d"), &dear),
        ("leaky", with(limit("leaky_bucket", 6, "1m"), json!({"max_delay": "1m"})), &json!({})),
        ("padded", (1..6).map(|days| large("fixed_window", &format!("{days}d"))).collect(), &dear),
        ("slots", limit("concurrency", 10, ""), &json!({})),
        (
            "banned",
            limit("fixed_window", 1, "1h"),
            &json!({"ban": {"after": 2, "within": "1h", "for": "1d"}}),
        ),
        (
            "struck",
            limit("fixed_window", 1, "1h"),
            &json!({"ban": {"after": 3, "within": "1h", "for": "1d"}}),
        ),
    ]
    .map(|(name, limits, more)| on_path(name, limits, more.clone()));
    json!({"name": "pinned", "rules": rules})
}

#[test]
fn the_same_requests_store_the_same_bytes_on_every_target() {
    let policy = every_kind();
    let mut proxy = Proxy::new(policy.clone());
    for time in [55_000, 58_500, 61_000] {
        for rule in policy["rules"].as_array().unwrap() {
            proxy.at(time).open(&to(rule["match"]["path"].as_str().unwrap(), "ann"));
        }
    }
    proxy.tick();
    let stored = proxy.store.dump().into_iter();
    let lines: String =
        stored.map(|(key, value)| format!("{} {}\n", hex(&key.0), hex(&value))).collect();
    assert!(lines.lines().eq(FORMAT_2.lines()), "stored:\n{lines}");
}

#[test]
fn format_1_opens_with_every_count_intact() {
    assert_every_count_is_intact(FORMAT_1);
}

#[test]
fn format_2_opens_with_every_count_intact() {
    assert_every_count_is_intact(FORMAT_2);
}

/// Each file holds three requests to each rule, at 55, 58.5 and 61 seconds.
fn assert_every_count_is_intact(file: &str) {
    let store = Store::default();
    for (key, value) in file.lines().map(|line| line.split_once(' ').unwrap()) {
        store.overwrite(&Key(unhex(key).try_into().unwrap()), &unhex(value));
    }
    let mut proxy = Proxy::on(store, every_kind(), 2, 77);
    let mut send = |path| proxy.at(75_000).send(&to(path, "ann"));

    const MOST: u64 = 50_000_000_000;
    const LEFT: u64 = 30_000_000_000;
    assert_eq!(send("/clock").quota(), (MOST, LEFT, 3_600));
    assert_eq!(send("/first").quota(), (MOST, LEFT, 86_455));
    assert_eq!(send("/staggered").remaining(), LEFT);
    assert_eq!(send("/month").quota(), (MOST, LEFT, 31 * 86_400));
    assert_eq!(send("/log").quota(), (10, 6, 116));
    assert_eq!(send("/merged").remaining(), LEFT);
    // A quarter of the previous minute's two requests has faded.
    assert_eq!(send("/counter").remaining(), LEFT + 2_500_000_000);
    assert_eq!(send("/token").remaining(), LEFT + MOST * 20 / (366 * 86_400));
    assert_eq!(send("/leaky").held, 10_000);
    assert_eq!(send("/padded").remaining(), LEFT);
    assert_eq!(send("/slots").remaining(), 6);
    assert_eq!(send("/banned").retry_after(), 86_400 - 14);
    assert_eq!(send("/struck").retry_after(), 86_400);
    assert_eq!(proxy.take_events().damaged_pages, 0);
}

#[test]
fn clients_hash_alike_on_every_target() {
    let digest = |settings: Value, address: &str| {
        let proxy = Proxy::new(policy(limit("fixed_window", 1, "1m"), settings));
        let mut request = MemoryRequest::new("GET", "shop.example", "/?q=a%20b");
        request.add_header("x-user", b"ann\xff").set_address(address.parse().unwrap());
        hex(&proxy.plan(&request).charges[0].client.to_bytes())
    };
    let digests = [
        hex(&Digest::of(b"default").to_bytes()),
        digest(json!({}), "192.0.2.1"),
        digest(json!({"key": []}), "192.0.2.1"),
        digest(json!({"key": "ip"}), "192.0.2.1"),
        digest(json!({"key": "ip"}), "2001:db8::1"),
        digest(json!({"key": ["host", "query:q"]}), "192.0.2.1"),
        digest(json!({"key": "header:absent"}), "192.0.2.1"),
        digest(json!({"key": "header:absent", "on_missing_key": "shared"}), "192.0.2.1"),
    ];
    assert_eq!(
        digests,
        [
            "ddf4ced2e6c0d32e516e0867e53d1ea1",
            "e304fa468ec123e7163241c493349723",
            "39e53cfaceb218d84170ac74fb423382",
            "d1968411534ef946965e25dc94784c7d",
            "7ded2a4fc14a1468e3f4302982060749",
            "01b32d243261a5a9230d109f01356862",
            "68bb4d89bcc44d4f83d01d802c5026bd",
            "606b4f4c17869f9b01ed8354680fa9ec"
        ]
    );
}

#[test]
fn redis_keys_are_alike_on_every_target() {
    let fleet = json!({"name": "shop", "redis": {"cluster": "redis"}});
    let mut proxy = Proxy::new(with(policy(limit("token_bucket", 9, "1m"), json!({})), fleet));
    let charges = proxy.open(&from("ann")).decision.enforced.charges;
    let receipt = Receipt { worker: 0xabc, slot: 7, id: 1 };
    let encoded = wire::encode(
        Digest::of(b"shop"),
        receipt,
        &[Operation::background(Verb::Take, charges)],
        RedisTime(Timestamp(START)),
    );
    assert_eq!(
        String::from_utf8(encoded.keys).unwrap(),
        "$47\r\ntg1:{a73546c9}:receipt:000000070000000000000abc\r\n\
         $47\r\ntg1:{a73546c9}:040539ff8ea2818c9664c22ab08da45c\r\n"
    );
}
