//! When the upstream's own quota headers say more than Tidegate's would.

use super::Headers;

/// Whether to leave a family of headers alone, given the least that it says remains.
fn prevails(theirs: Option<u64>, ours: u64, headers: &impl Headers) -> bool {
    let has = |name, value: &[u8]| headers.upstream_header(name).is_some_and(|sent| sent == value);
    // A gRPC server says 429 with the status `RESOURCE_EXHAUSTED`.
    theirs.is_some_and(|theirs| theirs < ours) || has(":status", b"429") || has("grpc-status", b"8")
}

/// `value` is the upstream's `X-RateLimit-Remaining`.
#[inline(never)]
pub fn x_ratelimit_prevails(value: Option<&[u8]>, remaining: u64, headers: &impl Headers) -> bool {
    prevails(value.and_then(|value| least(value, &[b""])), remaining, headers)
}

/// `value` is the upstream's `RateLimit`. Each draft has its own name for what remains.
pub fn ietf_prevails(value: &[u8], remaining: u64, headers: &impl Headers) -> bool {
    prevails(least(value, &[b"r=", b"a=", b"remaining="]), remaining, headers)
}

/// The least number that follows one of `keys` in a list. A fraction is rounded down.
#[inline(never)]
fn least(list: &[u8], keys: &[&[u8]]) -> Option<u64> {
    let mut least = None;
    for part in list.split(|byte| matches!(byte, b',' | b';')) {
        for text in keys.iter().filter_map(|key| part.trim_ascii().strip_prefix(*key)) {
            let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
            let number = digits.fold(None, |number: Option<u64>, digit| {
                Some(number.unwrap_or(0).saturating_mul(10).saturating_add(u64::from(digit - b'0')))
            });
            if number.is_some() && (least.is_none() || number < least) {
                least = number;
            }
        }
    }
    least
}
