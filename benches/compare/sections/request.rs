//! One fixed-window rule.

use serde_json::json;

use crate::Row;
use crate::common::load::{Reply, Traffic};
use crate::cost::{Cost, Reference};
use crate::policies::{TIGHT, by_address, daily, one_limit, one_rule};

pub fn rows() -> Vec<Row> {
    let allowed = || Cost::allowed(one_rule(json!({}))).at_most(1.05);
    let rejected = || Cost::rejected(one_limit(daily(TIGHT)));
    vec![
        Cost { rivals: true, ..allowed() }.row("allowed, one client"),
        allowed().traffic(Traffic::clients(1_000)).row("allowed, 1,000 clients"),
        Cost { rivals: true, ..rejected() }.at_most(0.95).row("rejected, one client"),
        rejected().traffic(Traffic::clients(10_000)).at_most(1.2).row("rejected, 10,000 clients"),
        Cost { reference: Reference::Floor("address"), ..Cost::allowed(by_address()) }
            .at_most(1.05)
            .row("address key"),
        allowed().traffic(browser()).row("browser-sized headers"),
        Cost::allowed(one_rule(json!({"match": {"path_prefix": "/admin"}})))
            .reply(Reply::UNLIMITED)
            .at_most(0.7)
            .row("no rule matches"),
    ]
}

/// About 1.2 KB in 17 headers.
fn browser() -> Traffic {
    let cookies: Vec<_> =
        (0..12).map(|index| format!("cookie{index}=0123456789abcdef0123456789abcdef")).collect();
    let agent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36";
    Traffic::clients(1)
        .header("user-agent", agent)
        .header(
            "accept",
            "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
        )
        .header("accept-encoding", "gzip, deflate, br, zstd")
        .header("accept-language", "en-GB,en;q=0.9,de;q=0.8")
        .header("cache-control", "max-age=0")
        .header("referer", "https://shop.example/catalogue/shoes?page=2&sort=price")
        .header("sec-ch-ua", r#""Chromium";v="140", "Not=A?Brand";v="24""#)
        .header("sec-ch-ua-mobile", "?0")
        .header("sec-ch-ua-platform", r#""Linux""#)
        .header("sec-fetch-dest", "document")
        .header("sec-fetch-mode", "navigate")
        .header("sec-fetch-site", "same-origin")
        .header("sec-fetch-user", "?1")
        .header("priority", "u=0, i")
        .header("cookie", &cookies.join("; "))
}
