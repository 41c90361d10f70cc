//! The ways in which servers read a path.

mod steps;

use std::ops::Range;

use steps::*;

/// The normal form, under which a policy's paths are known too.
const NORMAL: Steps = EARLY_SLASHES | PARAMETERS | DECODE_ALL | MERGE | DOTS;
const WHATWG: Steps = TABS | BACKSLASHES | DOTS;
const TOMCAT: Steps = PARAMETERS | DECODE_ALL | MERGE | DOTS;

/// What each server does to a path before it routes it.
const SERVERS: [Steps; 16] = [
    NORMAL,
    // Express, and Express when a `#` sends it to Node's `url.parse`.
    0,
    BACKSLASHES,
    // `new URL(origin + target)` and `new URL(target, origin)`, under routers that decode or do not.
    WHATWG,
    WHATWG | DECODE,
    WHATWG | AUTHORITY,
    WHATWG | AUTHORITY | DECODE,
    // Go's `ServeMux`, and the routers that use `URL.Path`.
    DECODE,
    DECODE_ALL,
    // nginx, with `merge_slashes` on and off.
    DECODE_ALL | MERGE | DOTS,
    DECODE_ALL | DOTS,
    // Tomcat, when it passes `%2F` through, and when it decodes it and allows backslashes.
    TOMCAT & !DECODE_SLASHES,
    TOMCAT | LATE_BACKSLASHES,
    // Spring's `PathPattern` and `UrlPathHelper`.
    PARAMETERS | DECODE,
    PARAMETERS | DECODE_ALL | MERGE,
    // IIS.
    DECODE_ALL | DECODE_UTF16 | LATE_BACKSLASHES | MERGE | DOTS,
];

/// Each server's reading is also taken with its slashes tidied, as a lenient router behind it would.
pub const MAX_READINGS: usize = 2 * SERVERS.len();

/// The different readings of one path, all in lower case. One is reused, to keep its buffers.
#[derive(Debug, Default)]
pub struct Readings {
    /// The path as sent, then the others.
    text: Vec<u8>,
    sent_length: usize,
    /// Servers may disagree about the path, and `others` has yet to be worked out.
    is_pending: bool,
    /// Where each is, and whether all its escapes have been decoded.
    others: Vec<(Range<usize>, bool)>,
}

#[derive(Clone, Copy)]
pub struct Reading<'a> {
    pub path: &'a [u8],
    /// Whether text taken from the path has still to be decoded.
    pub has_escapes: bool,
}

impl Readings {
    /// Starts again with the path of a request target.
    pub fn reset(&mut self, target: &[u8]) {
        let (path, is_odd) = survey(target);
        self.text.clear();
        self.text.extend(path.iter().map(u8::to_ascii_lowercase));
        self.others.clear();
        (self.sent_length, self.is_pending) = (path.len(), is_odd);
    }

    /// How many readings there are: from 1 to [`MAX_READINGS`].
    pub fn count(&mut self) -> usize {
        if self.is_pending {
            self.add_others(Steps::MAX);
        }
        1 + self.others.len()
    }

    /// Reading 0 is the path as sent. Ask for [`Self::count`] before any other.
    pub fn get(&self, index: usize) -> Reading<'_> {
        let sent = (0..self.sent_length, false);
        let (span, is_decoded) = self.others.get(index.wrapping_sub(1)).unwrap_or(&sent);
        Reading { path: &self.text[span.clone()], has_escapes: !is_decoded }
    }

    /// The length of all the readings that come before this one.
    pub fn bytes_before(&self, index: usize) -> usize {
        self.others.get(index.wrapping_sub(1)).map_or(0, |(span, _)| span.start)
    }

    /// The readings of a path in a policy, the normal form first. They leave out the steps that make
    /// another path of it: `//api` does not stand for `/`.
    pub fn of_pattern(path: &[u8]) -> Vec<Vec<u8>> {
        let mut readings = Self::default();
        readings.reset(path);
        readings.add_others(NORMAL | TIDY);
        let mut normal = readings.get(0).path.to_vec();
        apply(NORMAL | TIDY, &mut normal, 0);
        let mut all = vec![normal];
        all.extend((0..readings.count()).map(|index| readings.get(index).path.to_vec()));
        all
    }

    #[inline(never)]
    fn add_others(&mut self, allowed: Steps) {
        self.is_pending = false;
        let relevant = relevant_to(self.get(0).path) & allowed;
        let mut done = [0; SERVERS.len()];
        for (position, server) in SERVERS.iter().enumerate() {
            let steps = server & relevant;
            if done[..position].contains(&steps) {
                continue;
            }
            done[position] = steps;
            let is_decoded = steps & DECODE_ALL == DECODE_ALL;
            let exact = if steps == 0 {
                0..self.sent_length
            } else {
                self.add(0..self.sent_length, steps, is_decoded)
            };
            if relevant & TIDY != 0 {
                self.add(exact, TIDY, is_decoded);
            }
        }
    }

    /// Adds what `steps` make of some of the text, unless that is a reading already. Returns its place.
    fn add(&mut self, from: Range<usize>, steps: Steps, is_decoded: bool) -> Range<usize> {
        let start = self.text.len();
        if self.text.get(from.start) != Some(&b'/') {
            self.text.push(b'/');
        }
        self.text.extend_from_within(from);
        apply(steps, &mut self.text, start);
        let new = &self.text[start..];
        for (span, other_is_decoded) in
            [&(0..self.sent_length, false)].into_iter().chain(&self.others)
        {
            if self.text[span.clone()] == *new
                && (*other_is_decoded == is_decoded || !new.contains(&b'%'))
            {
                self.text.truncate(start);
                return span.clone();
            }
        }
        self.others.push((start..self.text.len(), is_decoded));
        start..self.text.len()
    }
}

/// The segments of a path, or `None` for a target such as `*`.
pub fn segments(path: &[u8]) -> Option<impl Iterator<Item = &[u8]> + Clone> {
    Some(path.strip_prefix(b"/")?.split(|&byte| byte == b'/'))
}

/// Finds, in one pass, where the path ends and whether servers may disagree about it.
fn survey(target: &[u8]) -> (&[u8], bool) {
    let (mut path, mut is_odd) = (target, false);
    let mut previous = 0;
    for (at, &byte) in target.iter().enumerate() {
        if byte <= b'\\' {
            match byte {
                b'?' | b'#' => {
                    path = &target[..at];
                    break;
                }
                b'%' | b';' | b'\\' | b'\t' => is_odd = true,
                b'/' | b'.' => is_odd |= previous == b'/',
                _ => {}
            }
        }
        previous = byte;
    }
    is_odd |= !matches!(path, [] | [b'/']) && (!path.starts_with(b"/") || previous == b'/');
    (path, is_odd)
}
