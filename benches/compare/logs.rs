//! Made-up access logs, the same on every run.

use std::io::{self, BufWriter, Write};

use jiff::Timestamp;

use crate::common::load::client_address;

const START_SECOND: i64 = 1_738_108_800;
const LINES_PER_SECOND: u64 = 250;
const AGENT: &str = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36";

#[derive(Clone, Copy)]
pub enum Format {
    Common,
    Combined,
    Envoy,
    Istio,
    JsonLines,
}

/// A few clients send much of the traffic, there is one for every ten lines, and lines are out of
/// order by up to a second.
pub fn write(format: Format, lines: u64, output: impl Write) -> io::Result<()> {
    let mut output = BufWriter::with_capacity(1 << 16, output);
    let mut random = fastrand::Rng::with_seed(1);
    let stamp = |second: u64| {
        let pattern = match format {
            Format::Common | Format::Combined => "%d/%b/%Y:%H:%M:%S +0000",
            Format::Envoy | Format::Istio => "%Y-%m-%dT%H:%M:%S",
            Format::JsonLines => "%s",
        };
        Timestamp::constant(START_SECOND + second as i64, 0).strftime(pattern).to_string()
    };
    let stamps: Vec<_> = (0..lines / LINES_PER_SECOND + 2).map(stamp).collect();

    for line in 0..lines {
        let time = line * 1_000 / LINES_PER_SECOND + random.u64(..1_000);
        let (second, millisecond) = (&stamps[time as usize / 1_000], time % 1_000);
        let ip = client_address((random.f64().powi(6) * (lines / 10) as f64) as u64);
        let (method, path, status) = match random.u8(..20) {
            0 => ("POST", "/login?attempt=", 401),
            1..8 => ("GET", "/static/image-", 200),
            _ => ("GET", "/api/items/", 200),
        };
        let id = random.u16(..);
        match format {
            Format::Common | Format::Combined => {
                write!(
                    output,
                    r#"{ip} - - [{second}] "{method} {path}{id} HTTP/1.1" {status} 5120"#
                )?;
                if let Format::Combined = format {
                    write!(output, r#" "https://shop.example/" "{AGENT}""#)?;
                }
            }
            Format::Envoy | Format::Istio => {
                let istio = matches!(format, Format::Istio);
                let details = if istio { r#" via_upstream - "-""# } else { "" };
                write!(
                    output,
                    r#"[{second}.{millisecond:03}Z] "{method} {path}{id} HTTP/1.1" {status} -{details} 0 5120 4 3 "{ip}" "{AGENT}" "84961386-6d84-929d-98bd-c5aee93b5c88" "shop.example" "192.0.2.7:80""#
                )?;
                if istio {
                    write!(
                        output,
                        " outbound|80||shop.default.svc.cluster.local 192.0.2.2:37652 192.0.2.2:8080 {ip}:46520 - default"
                    )?;
                }
            }
            Format::JsonLines => write!(
                output,
                r#"{{"time":{second}.{millisecond:03},"ip":"{ip}","method":"{method}","host":"shop.example","path":"{path}{id}","headers":{{"user-agent":"{AGENT}"}},"status":{status}}}"#
            )?,
        }
        writeln!(output)?;
    }
    output.flush()
}
