//! The values of a request's sources, each worked out when first asked for.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::Policy;
use super::fetch::{Address, AnyRequest, Fetcher};
use super::pattern::Pattern;
use super::source::{SourceId, SourceKind};
use crate::request::path::{Reading, Readings};
use crate::request::property::{self, Numbers};
use crate::request::{credentials, fields};

/// More than the longest path that Envoy accepts by default.
const MAX_BYTES_FOR_REGEXES: usize = 64 << 10;

/// Buffers that outlive a request, so that the next one allocates nothing.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    values: Values,
    paths: Readings,
    /// For each source, its values and the stamp under which they hold.
    known: Vec<(u64, Range<usize>)>,
    /// Rises with each request, reading and pattern, which saves clearing `known`.
    last_stamp: u64,
    /// The results of slow tests, by their addresses, that hold under every reading of the path.
    remembered: FxHashMap<usize, (u64, bool)>,
}

#[derive(Debug, Default)]
struct Values {
    bytes: Vec<u8>,
    spans: Vec<Range<usize>>,
}

impl Values {
    /// Adds what `write` appends, and returns it. An empty value is absent.
    fn write(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> &mut [u8] {
        let start = self.bytes.len();
        write(&mut self.bytes);
        if self.bytes.len() > start {
            self.spans.push(start..self.bytes.len());
        }
        &mut self.bytes[start..]
    }

    fn push(&mut self, value: &[u8]) -> &mut [u8] {
        self.write(|bytes| bytes.extend_from_slice(value))
    }

    fn push_path_text(&mut self, text: &[u8], reading: Reading) {
        if reading.has_escapes {
            self.write(|bytes| fields::decode(text, bytes)).make_ascii_lowercase();
        } else {
            self.push(text);
        }
    }
}

/// Some servers decode cookies and some do not, so a request with an escaped one is planned both ways.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cookies {
    /// Decoding would change none of those that have been read.
    Plain,
    Escaped,
    Decoded,
}

pub(super) struct Reader<'a> {
    pub policy: &'a Policy,
    fetcher: Fetcher<'a>,
    scratch: &'a mut Scratch,
    address: Option<Address>,
    /// Which reading of the path is being planned.
    reading: usize,
    has_path: bool,
    cookies: Cookies,
    is_preflight: Option<bool>,
    pattern: Option<&'a Pattern>,
    request_stamp: u64,
    path_stamp: u64,
}

impl<'a> Reader<'a> {
    pub fn new(policy: &'a Policy, request: &'a dyn AnyRequest, scratch: &'a mut Scratch) -> Self {
        scratch.values.bytes.clear();
        scratch.values.spans.clear();
        if scratch.known.len() < policy.sources.len() {
            scratch.known.resize(policy.sources.len(), (0, 0..0));
        }
        scratch.last_stamp += 1;
        Self {
            policy,
            fetcher: Fetcher::new(request, policy.header_lengths),
            address: None,
            reading: 0,
            has_path: false,
            cookies: Cookies::Plain,
            is_preflight: None,
            pattern: None,
            request_stamp: scratch.last_stamp,
            path_stamp: scratch.last_stamp,
            scratch,
        }
    }

    /// Moves on to the next way in which a server could read the request, if there is one. Only what
    /// has been asked for can differ.
    pub fn next_reading(&mut self) -> bool {
        if self.has_path && self.reading + 1 < self.scratch.paths.count() {
            self.reading += 1;
        } else if self.cookies == Cookies::Escaped {
            (self.reading, self.cookies) = (0, Cookies::Decoded);
            self.request_stamp = self.scratch.last_stamp + 1;
        } else {
            return false;
        }
        self.set_pattern(None);
        self.path_stamp = self.scratch.last_stamp;
        true
    }

    #[cfg(feature = "inspect")]
    pub fn decodes_cookies(&self) -> bool {
        self.cookies == Cookies::Decoded
    }

    /// Says which of a rule's paths `param` and `pattern` refer to.
    pub fn set_pattern(&mut self, pattern: Option<&'a Pattern>) {
        self.pattern = pattern;
        self.scratch.last_stamp += 1;
    }

    /// The current reading of the path. It is empty if the request has none.
    #[inline(never)]
    pub fn path(&mut self) -> &[u8] {
        if !self.has_path {
            let target = self.fetcher.header(b":path").next().unwrap_or_default();
            self.scratch.paths.reset(target);
            self.has_path = true;
        }
        self.scratch.paths.get(self.reading).path
    }

    /// Whether the readings before this one are too long for regexes to go on being run on them.
    pub fn has_read_too_much(&self) -> bool {
        self.scratch.paths.bytes_before(self.reading) > MAX_BYTES_FOR_REGEXES
    }

    /// Runs a slow test of a source outside the path at most twice, however many readings the path has.
    /// `key` identifies the test.
    pub fn remember(&mut self, key: usize, run: impl FnOnce(&mut Self) -> bool) -> bool {
        // Most requests have one reading, and would gain nothing.
        if self.reading == 0 {
            return run(self);
        }
        match self.scratch.remembered.get(&key) {
            Some(&(stamp, holds)) if stamp == self.request_stamp => holds,
            _ => {
                let holds = run(self);
                self.scratch.remembered.insert(key, (self.request_stamp, holds));
                holds
            }
        }
    }

    /// The `Authorization` headers with their schemes as the client spelled them.
    pub fn authorization_as_sent(&mut self) -> Vec<&'a [u8]> {
        let lines = self.fetcher.header(b"authorization").map(<[u8]>::trim_ascii);
        lines.filter(|line| !line.is_empty()).collect()
    }

    #[inline(never)]
    pub fn address(&mut self) -> Address {
        *self.address.get_or_insert_with(|| self.fetcher.address(&self.policy.client_ip))
    }

    /// `needs_headers` says that the caller is about to read some.
    pub fn is_preflight(&mut self, needs_headers: bool) -> bool {
        *self.is_preflight.get_or_insert_with(|| self.fetcher.is_preflight(needs_headers))
    }

    pub fn met_untrusted_address(&self) -> bool {
        self.address == Some(Address::Untrusted)
    }

    /// The positions, for [`Self::value`], of a source's values. `ip` has none: see [`Self::address`].
    pub fn find(&mut self, source: SourceId) -> Range<usize> {
        let kind = &self.policy.sources[source].kind;
        let stamp = match kind {
            SourceKind::Path => self.path_stamp,
            SourceKind::Param(_) | SourceKind::Pattern => self.scratch.last_stamp,
            _ => self.request_stamp,
        };
        if self.scratch.known[source].0 != stamp {
            self.learn(source, kind, stamp);
        }
        self.scratch.known[source].1.clone()
    }

    #[inline(never)]
    fn learn(&mut self, source: SourceId, kind: &'a SourceKind, stamp: u64) {
        let mut start = self.scratch.values.spans.len();
        match kind {
            SourceKind::Ip => {}
            SourceKind::Header(name) => {
                for line in self.fetcher.header(name.as_bytes()).map(<[u8]>::trim_ascii) {
                    self.scratch.values.write(|bytes| match kind.is_authorization() {
                        true => credentials::authorization(line, bytes),
                        false => bytes.extend_from_slice(line),
                    });
                }
            }
            SourceKind::Cookie(name) => start = self.read_cookies(name),
            _ => self.read(kind),
        }
        self.scratch.known[source] = (stamp, start..self.scratch.values.spans.len());
    }

    pub fn value(&self, position: usize) -> &[u8] {
        let values = &self.scratch.values;
        &values.bytes[values.spans[position].clone()]
    }

    pub fn values(&mut self, source: SourceId) -> impl ExactSizeIterator<Item = &[u8]> {
        self.find(source).map(|position| self.value(position))
    }

    /// The positions of the same values as the client sent them. Only a decoded cookie's differ.
    pub fn as_sent(&self, source: SourceId, found: Range<usize>) -> Range<usize> {
        let is_cookie = || matches!(self.policy.sources[source].kind, SourceKind::Cookie(_));
        match self.cookies == Cookies::Decoded && is_cookie() {
            true => found.start - found.len()..found.start,
            false => found,
        }
    }

    /// Whether the values of a source are the items of a list.
    pub fn is_list(&mut self, source: SourceId) -> bool {
        match &self.policy.sources[source].kind {
            SourceKind::Jwt(path) | SourceKind::Property(path, _) => {
                self.fetcher.property(path).is_some_and(property::is_table)
            }
            _ => false,
        }
    }

    /// Adds the values as sent and then, if this reading decodes them, each of them decoded. Returns
    /// where those of this reading start.
    #[inline(never)]
    fn read_cookies(&mut self, name: &str) -> usize {
        let values = &mut self.scratch.values;
        let mut start = 0;
        for decodes in
            [false, true].into_iter().take(1 + usize::from(self.cookies == Cookies::Decoded))
        {
            start = values.spans.len();
            for line in self.fetcher.header(b"cookie") {
                for cookie in credentials::cookies(line, name.as_bytes()) {
                    if decodes {
                        values.write(|bytes| cookie.decode(bytes));
                    } else {
                        values.push(cookie.text);
                    }
                    if self.cookies == Cookies::Plain && cookie.may_have_escapes() {
                        self.cookies = Cookies::Escaped;
                    }
                }
            }
        }
        start
    }

    #[inline(never)]
    fn read(&mut self, kind: &'a SourceKind) {
        if matches!(kind, SourceKind::Path | SourceKind::Param(_)) {
            self.path();
        }
        let Scratch { values, paths, .. } = &mut *self.scratch;
        match kind {
            SourceKind::Path => {
                let reading = paths.get(self.reading);
                values.push_path_text(reading.path, reading);
            }
            SourceKind::Param(name) => {
                let reading = paths.get(self.reading);
                let segment = self.pattern.and_then(|pattern| pattern.param(name, reading.path));
                values.push_path_text(segment.unwrap_or_default(), reading);
            }
            SourceKind::Pattern => {
                values.push(self.pattern.map_or(&[], |pattern| pattern.text.as_bytes()));
            }
            SourceKind::Principal => {
                values.push(self.fetcher.principal().unwrap_or_default());
            }
            SourceKind::Jwt(path) => {
                read_property(self.fetcher.property(path), Numbers::Doubles, values)
            }
            SourceKind::Property(path, numbers) => {
                read_property(self.fetcher.property(path), *numbers, values);
            }
            _ if let Some(path) = kind.property() => {
                values.push(self.fetcher.property(path).unwrap_or_default());
            }
            _ => {
                for line in self.fetcher.header(kind.header().unwrap_or_default()) {
                    read_header(kind, line, values);
                }
            }
        }
    }
}

fn read_property(value: Option<&[u8]>, numbers: Numbers, values: &mut Values) {
    numbers.decode(value.unwrap_or_default(), &mut |text| {
        values.push(text);
    });
}

fn read_header(kind: &SourceKind, line: &[u8], values: &mut Values) {
    match kind {
        SourceKind::Method => values.push(line).make_ascii_uppercase(),
        SourceKind::Host => {
            values.write(|bytes| fields::host(line, bytes));
        }
        SourceKind::Query(name) => {
            for value in fields::query_values(line, name.as_bytes()) {
                values.write(|bytes| bytes.extend(fields::form_decoded(value)));
            }
        }
        _ => _ = values.push(line),
    }
}
