//! What servers do to a path. Each step is one pass, in place, and none makes the path longer.

/// A set of steps. They are taken in the order of their bits.
pub type Steps = u16;

/// Removes tabs.
pub const TABS: Steps = 1;
/// Takes `\` for `/`.
pub const BACKSLASHES: Steps = 1 << 1;
/// Takes the `x` of `//x/a` for a host.
pub const AUTHORITY: Steps = 1 << 2;
/// Decodes `%2f` first, so that it ends `;parameters`.
pub const EARLY_SLASHES: Steps = 1 << 3;
/// Removes `;parameters`, up to the next slash.
pub const PARAMETERS: Steps = 1 << 4;
/// Decodes as a router does that splits first: `%2f` stays within its segment. `%25` stays too, so
/// that the segment can be decoded later.
pub const DECODE: Steps = 1 << 5;
/// With [`DECODE`]: decodes those two as well.
pub const DECODE_SLASHES: Steps = 1 << 6;
pub const DECODE_ALL: Steps = DECODE | DECODE_SLASHES;
/// With [`DECODE`]: decodes `%u0061` as well.
pub const DECODE_UTF16: Steps = 1 << 7;
/// Takes `\` for `/`, even if it was escaped.
pub const LATE_BACKSLASHES: Steps = 1 << 8;
/// Merges slashes.
pub const MERGE: Steps = 1 << 9;
/// Resolves `.` and `..`.
pub const DOTS: Steps = 1 << 10;
/// Merges slashes, and removes the one at the end.
pub const TIDY: Steps = 1 << 11;

/// The steps that could change a path, alone or after others. Leaving out the rest keeps a path such
/// as `/a%20b` down to the two readings that it has.
pub fn relevant_to(mut path: &[u8]) -> Steps {
    let (mut steps, mut previous) = if path.starts_with(b"/") { (0, 0) } else { (TIDY, b'/') };
    while let [first, rest @ ..] = path {
        let (byte, rest) = escape(path).unwrap_or((*first, rest));
        steps |= match (*first, byte) {
            (b'%', b'%') if rest.starts_with(b"u") => return Steps::MAX,
            (b'\t', _) | (_, b'\\') => return Steps::MAX,
            (b'%', b'/') => DECODE_ALL | EARLY_SLASHES,
            (b'%', b'%') => DECODE_ALL,
            (b'%', _) => DECODE,
            (b';', _) => PARAMETERS,
            _ => 0,
        };
        steps |= match (previous, byte) {
            (b'/', b'/' | b';') => AUTHORITY | MERGE | TIDY,
            (b'/', b'.') => DOTS | TIDY,
            _ => 0,
        };
        (previous, path) = (byte, rest);
    }
    if previous == b'/' { steps | TIDY } else { steps }
}

/// Takes these steps on the path that fills `text` from `start`. It is in lower case, and starts with
/// a slash.
#[inline(never)]
pub fn apply(steps: Steps, text: &mut Vec<u8>, start: usize) {
    let mut left = steps & !(DECODE_SLASHES | DECODE_UTF16);
    while left != 0 {
        let step = 1 << left.trailing_zeros();
        left ^= step;
        let path = &mut text[start..];
        let length = match step {
            TABS => retain(path, |_, byte| byte != b'\t'),
            BACKSLASHES | LATE_BACKSLASHES => {
                path.iter_mut().filter(|byte| **byte == b'\\').for_each(|byte| *byte = b'/');
                path.len()
            }
            AUTHORITY => remove_authority(path),
            PARAMETERS => remove_parameters(path),
            EARLY_SLASHES => decode(path, 0),
            DECODE => decode(path, steps),
            DOTS => resolve_dots(path, steps & DECODE == 0),
            _ => {
                let length = retain(path, |previous, byte| (previous, byte) != (b'/', b'/'));
                length - usize::from(step == TIDY && matches!(path[..length], [_, .., b'/']))
            }
        };
        text.truncate(start + length);
    }
}

// Each function below moves its result to the front of `path`, and returns the result's length.

/// `keep` is given the byte before each byte too.
fn retain(path: &mut [u8], mut keep: impl FnMut(u8, u8) -> bool) -> usize {
    let (mut length, mut previous) = (0, 0);
    for at in 0..path.len() {
        let byte = path[at];
        path[length] = byte;
        length += usize::from(keep(previous, byte));
        previous = byte;
    }
    length
}

fn remove_authority(path: &mut [u8]) -> usize {
    if !path.starts_with(b"//") {
        return path.len();
    }
    let host_end = path.windows(2).position(|pair| pair[0] != b'/' && pair[1] == b'/');
    let Some(host_end) = host_end else { return 1 };
    path.copy_within(host_end + 1.., 0);
    path.len() - host_end - 1
}

fn remove_parameters(path: &mut [u8]) -> usize {
    let mut in_parameters = false;
    retain(path, |_, byte| {
        in_parameters = byte == b';' || (in_parameters && byte != b'/');
        !in_parameters
    })
}

/// Without [`DECODE`] among the steps, decodes only `%2f`.
fn decode(path: &mut [u8], steps: Steps) -> usize {
    let is_wanted = |byte| match steps & DECODE_ALL {
        DECODE_ALL => true,
        DECODE => !matches!(byte, b'/' | b'%'),
        _ => byte == b'/',
    };
    let (mut at, mut length) = (0, 0);
    while at < path.len() {
        if steps & DECODE_UTF16 != 0
            && let Some(character) = utf16_escape(&path[at..])
        {
            length += character.to_ascii_lowercase().encode_utf8(&mut path[length..]).len();
            at += "%u0061".len();
            continue;
        }
        let (byte, taken) = match escape(&path[at..]) {
            Some((byte, _)) if is_wanted(byte) => (byte.to_ascii_lowercase(), "%61".len()),
            _ => (path[at], 1),
        };
        path[length] = byte;
        (at, length) = (at + taken, length + 1);
    }
    length
}

/// As RFC 3986 does it: `..` removes an empty segment like any other, and a last dot segment leaves
/// a slash.
fn resolve_dots(path: &mut [u8], has_escaped_dots: bool) -> usize {
    let (mut at, mut length) = (0, 0);
    while at < path.len() {
        let end = path[at + 1..]
            .iter()
            .position(|&byte| byte == b'/')
            .map_or(path.len(), |it| at + 1 + it);
        let (mut rest, mut dots) = (&path[at + 1..end], 0);
        while let Some(after) =
            rest.strip_prefix(b".").or(rest.strip_prefix(b"%2e").filter(|_| has_escaped_dots))
        {
            (rest, dots) = (after, dots + 1);
        }
        if rest.is_empty() && matches!(dots, 1 | 2) {
            if dots == 2 {
                length = path[..length].iter().rposition(|&byte| byte == b'/').unwrap_or(0);
            }
            path[length] = b'/';
            length += usize::from(end == path.len());
        } else {
            path.copy_within(at..end, length);
            length += end - at;
        }
        at = end;
    }
    length
}

/// The byte that a leading percent-escape stands for, and the text after it.
fn escape(text: &[u8]) -> Option<(u8, &[u8])> {
    let [b'%', high, low, rest @ ..] = text else { return None };
    Some((hex(*high, *low)?, rest))
}

fn utf16_escape(text: &[u8]) -> Option<char> {
    let [b'%', b'u', first, second, third, fourth, ..] = *text else { return None };
    char::from_u32(u32::from(hex(first, second)?) << 8 | u32::from(hex(third, fourth)?))
}

fn hex(high: u8, low: u8) -> Option<u8> {
    let digit = |byte| char::from(byte).to_digit(16);
    Some((digit(high)? << 4 | digit(low)?) as u8)
}
