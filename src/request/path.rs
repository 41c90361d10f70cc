//! The forms in which a server might read a path.

/// A request is held to the limits of every form of its path. All forms are in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Sent,
    /// No `;parameters`, escapes decoded, slashes merged, dot segments resolved, no trailing slash.
    Normal,
    /// The normal form as a router sees it that splits before it decodes: `%2f` stays within its
    /// segment. `%25` stays too, so that the segment can be decoded later.
    Segmented,
}

impl Form {
    /// Whether text taken from this form has still to be decoded.
    pub fn has_escapes(self) -> bool {
        self != Self::Normal
    }

    /// Replaces the contents of `out` with this form of a request target, less its query. Returns
    /// the other forms that may differ from the path as sent.
    pub fn write(self, target: &[u8], out: &mut Vec<u8>) -> &'static [Form] {
        let (path, others) = survey(target);
        out.clear();
        if self == Self::Sent || others.is_empty() {
            out.extend(path.iter().map(u8::to_ascii_lowercase));
        } else {
            self.normalize(path, out);
        }
        others
    }

    fn normalize(self, mut path: &[u8], out: &mut Vec<u8>) {
        while !path.is_empty() {
            let start = out.len();
            out.push(b'/');
            path = self.write_segment(path, out);
            match &out[start + 1..] {
                b"" | b"." => out.truncate(start),
                b".." => {
                    let parent = out[..start].iter().rposition(|&byte| byte == b'/');
                    out.truncate(parent.unwrap_or(0));
                }
                _ => {}
            }
        }
        if out.is_empty() {
            out.push(b'/');
        }
    }

    /// Appends the first segment, and returns what follows its slash.
    fn write_segment<'a>(self, mut path: &'a [u8], out: &mut Vec<u8>) -> &'a [u8] {
        let mut in_parameters = false;
        while let [first, rest @ ..] = path {
            let escaped = escape(path)
                .filter(|&(byte, _)| self != Self::Segmented || !matches!(byte, b'/' | b'%'));
            let (byte, rest) = escaped.unwrap_or((*first, rest));
            path = rest;
            in_parameters |= *first == b';';
            match byte {
                b'/' => break,
                _ if in_parameters => {}
                _ => out.push(byte.to_ascii_lowercase()),
            }
        }
        path
    }
}

/// The segments of a path, or `None` for a target such as `*`.
pub fn segments(path: &[u8]) -> Option<impl Iterator<Item = &[u8]> + Clone> {
    Some(path.strip_prefix(b"/")?.split(|&byte| byte == b'/'))
}

/// Finds, in one pass, where the path ends and which other forms it needs.
fn survey(target: &[u8]) -> (&[u8], &'static [Form]) {
    let (mut path, mut is_odd, mut has_escaped_slash) = (target, false, false);
    let mut previous = 0;
    for (at, &byte) in target.iter().enumerate() {
        if byte <= b'?' {
            match byte {
                b'?' | b'#' => {
                    path = &target[..at];
                    break;
                }
                b'%' | b';' => {
                    is_odd = true;
                    has_escaped_slash |= matches!(escape(&target[at..]), Some((b'/', _)));
                }
                b'/' | b'.' => is_odd |= previous == b'/',
                _ => {}
            }
        }
        previous = byte;
    }
    is_odd |= !matches!(path, [] | [b'/']) && (!path.starts_with(b"/") || previous == b'/');
    match (is_odd, has_escaped_slash) {
        (false, _) => (path, &[]),
        (true, false) => (path, &[Form::Normal]),
        (true, true) => (path, &[Form::Normal, Form::Segmented]),
    }
}

/// The byte that a leading percent-escape stands for, and the text after it.
fn escape(text: &[u8]) -> Option<(u8, &[u8])> {
    let [b'%', high, low, rest @ ..] = text else { return None };
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    Some(((digit(high)? << 4 | digit(low)?) as u8, rest))
}
