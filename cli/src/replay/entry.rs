//! One logged request as a compact record, and that record as a request that a policy can read.

use std::io::{Cursor, Write};
use std::net::{IpAddr, SocketAddr};

use tidegate::limiter::Upstream;
use tidegate::request::{Request, address};
use tidegate::time::{DAY, Millis};

use super::codec::{Decoder, put_bytes, put_number};
use super::fields::{Field, Fields, Side};

/// Which line of which log.
#[derive(Clone, Copy)]
pub struct Place {
    pub file: usize,
    pub line: u64,
}

/// What the upstream cluster of an Istio proxy says about a request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Direction {
    #[default]
    Unknown,
    /// To a sidecar's own pod.
    Inbound,
    /// To another service: every request of a gateway, and a sidecar's pod's own calls.
    Outbound,
}

/// What a line shows about the way that the proxy logs.
#[derive(Clone, Copy, Default)]
pub struct Signs {
    pub envoy_gateway_path: bool,
    /// Envoy adds its own headers, one of which keeps the path from before a rewrite.
    pub envoy_headers: bool,
    pub options: bool,
}

impl Signs {
    pub fn add(&mut self, other: Self) {
        self.envoy_gateway_path |= other.envoy_gateway_path;
        self.envoy_headers |= other.envoy_headers;
        self.options |= other.options;
    }
}

/// Gathers what a format finds in a line.
pub struct EntryWriter {
    pub status: Option<u64>,
    pub duration: Option<Millis>,
    pub direction: Direction,
    pub signs: Signs,
    /// The line names a client in `X-Forwarded-For`, and its address is not that client's.
    pub has_unused_forwarded: bool,
    pub present: Vec<Field>,
    address: Option<IpAddr>,
    fields: Fields,
    encoded: Vec<u8>,
}

impl EntryWriter {
    pub fn new(fields: Fields) -> Self {
        Self {
            status: None,
            duration: None,
            direction: Direction::Unknown,
            signs: Signs::default(),
            has_unused_forwarded: false,
            present: Vec::new(),
            address: None,
            fields,
            encoded: Vec::new(),
        }
    }

    pub fn clear(&mut self) {
        (self.status, self.duration, self.address) = (None, None, None);
        (self.direction, self.signs, self.has_unused_forwarded) = Default::default();
        self.encoded.clear();
        self.present.clear();
    }

    pub fn fields(&self) -> &Fields {
        &self.fields
    }

    pub fn into_fields(self) -> Fields {
        self.fields
    }

    #[inline]
    pub fn wants(&self, field: Field) -> bool {
        self.fields.0[field.0].wanted
    }

    #[inline(always)]
    pub fn field(&mut self, field: Field, value: &[u8]) {
        let is_options = field == Field::METHOD && value == b"OPTIONS";
        self.signs.options |= is_options;
        let Some(first_byte) = value.get(..1) else { return };
        if self.wants(field) || is_options {
            self.keep(field, value);
        } else if field != Field::METHOD && self.fields.0[field.0].marks_preflight {
            // That shows that it was sent, and keeps credentials out of temporary files.
            self.keep(field, first_byte);
        }
    }

    fn keep(&mut self, field: Field, value: &[u8]) {
        if !self.present.contains(&field) {
            self.present.push(field);
        }
        put_number(&mut self.encoded, field.0 as u64);
        put_bytes(&mut self.encoded, value);
    }

    /// Sets the path, and the host too if the target is a whole URL, as Envoy does.
    pub fn target(&mut self, target: &[u8]) {
        let after_scheme = [&b"http://"[..], b"https://"].into_iter().find_map(|scheme| {
            let (start, rest) = target.split_at_checked(scheme.len())?;
            start.eq_ignore_ascii_case(scheme).then_some(rest)
        });
        let Some(rest) = after_scheme else {
            return self.field(Field::PATH, target);
        };
        let (host, path) = rest.split_at(memchr::memchr2(b'/', b'?', rest).unwrap_or(rest.len()));
        self.field(Field::HOST, host);
        match path {
            [b'/', ..] => self.field(Field::PATH, path),
            _ => self.field(Field::PATH, &[b"/", path].concat()),
        }
    }

    /// Sets the client's address, if that is what the text is. It may have a port.
    pub fn address(&mut self, text: &[u8]) -> bool {
        let Some(address) = address::parse(text) else { return false };
        self.address = Some(address);
        if text.ends_with(b":0") {
            // The log's word is taken, and port 0 would mark the address as the caller's own claim.
            let mut with_port = Cursor::new([0; 64]);
            let _always_fits = write!(with_port, "{}", SocketAddr::new(address, 1));
            self.field(Field::ADDRESS, &with_port.get_ref()[..with_port.position() as usize]);
        } else {
            self.field(Field::ADDRESS, text);
        }
        true
    }

    pub fn has_address(&self) -> bool {
        self.address.is_some()
    }

    /// Sets the address where a server may log `X-Forwarded-For` in its place. Only the last
    /// entry is surely not the client's own word.
    pub fn address_list(&mut self, list: &[u8]) -> bool {
        let Some(comma) = memchr::memrchr(b',', list) else {
            return !list.is_empty() && self.address(list);
        };
        if !self.present.contains(&Field::FORWARDED_FOR) {
            self.field(Field::FORWARDED_FOR, list);
        }
        self.has_unused_forwarded = true;
        self.address(list[comma + 1..].trim_ascii())
    }

    /// Notes whether the address came from this `X-Forwarded-For`, or is a balancer's.
    pub fn compare_with_forwarded(&mut self, list: &[u8]) {
        let entries = list.rsplit(|&byte| byte == b',').filter(|entry| !entry.is_empty());
        let mut addresses = entries.filter_map(address::parse).peekable();
        self.has_unused_forwarded |=
            addresses.peek().is_some() && addresses.all(|it| Some(it) != self.address);
    }

    /// Replaces `record` with this entry.
    pub fn finish(&self, place: Place, record: &mut Vec<u8>) {
        record.clear();
        let file = (place.file as u64) << 1 | u64::from(self.direction == Direction::Outbound);
        for number in
            [file, place.line, self.status.unwrap_or(0), self.duration.unwrap_or_default().0]
        {
            put_number(record, number);
        }
        record.extend_from_slice(&self.encoded);
    }
}

pub struct Entry<'a> {
    pub place: Place,
    pub is_outbound: bool,
    /// Absent when the log has none, or the client left before the response.
    status: Option<u16>,
    pub duration: Millis,
    encoded: Decoder<'a>,
    fields: &'a Fields,
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn decode(record: &'a [u8], fields: &'a Fields) -> Self {
        let mut encoded = Decoder(record);
        let file = encoded.number();
        let place = Place { file: (file >> 1) as usize, line: encoded.number() };
        let status = u16::try_from(encoded.number()).ok().filter(|&status| status != 0);
        Self {
            place,
            is_outbound: file & 1 == 1,
            status,
            duration: Millis(encoded.number()).min(DAY),
            encoded,
            fields,
        }
    }

    /// Each value of a header or property.
    fn all(&self, side: Side, name: &[u8]) -> impl Iterator<Item = &'a [u8]> {
        self.values(side).filter_map(move |(other, value)| (other == name).then_some(value))
    }

    fn values(&self, side: Side) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let (mut rest, slots) = (self.encoded, &self.fields.0);
        std::iter::from_fn(move || {
            (!rest.0.is_empty()).then(|| (&slots[rest.number() as usize], rest.bytes()))
        })
        .filter(move |(slot, _)| slot.side == side)
        .map(|(slot, value)| (slot.name.as_slice(), value))
    }
}

impl Request for Entry<'_> {
    fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.values(Side::Request).map(|(name, value)| (name as &[u8], value as &[u8]))
    }

    fn property(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.all(Side::Property, path).next().map(<[u8]>::to_vec)
    }
}

impl Upstream for Entry<'_> {
    fn status(&self) -> Option<u16> {
        self.status
    }

    fn header(&self, name: &str) -> Option<Vec<u8>> {
        self.all(Side::Response, name.as_bytes()).next().map(<[u8]>::to_vec)
    }
}
