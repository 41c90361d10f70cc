//! The parts of a logged request that the policy reads. Nothing else of a line is kept.

use tidegate::policy::{Policy, SourceKind};
use tidegate::request::preflight::PREFLIGHT_HEADERS;
use tidegate::request::property::{ROUTE_NAME, SOURCE_ADDRESS};

/// An index into [`Fields`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Field(pub usize);

impl Field {
    pub const ADDRESS: Self = Self(0);
    pub const ROUTE: Self = Self(1);
    pub const METHOD: Self = Self(2);
    pub const PATH: Self = Self(3);
    pub const HOST: Self = Self(4);
    pub const USER_AGENT: Self = Self(5);
    pub const REFERER: Self = Self(6);
    pub const FORWARDED_FOR: Self = Self(7);
    pub const REQUEST_ID: Self = Self(8);
}

/// The fields that the formats know by position, in the order of the constants above.
const FIXED: [(Side, &[u8]); 9] = [
    (Side::Property, SOURCE_ADDRESS),
    (Side::Property, ROUTE_NAME),
    (Side::Request, b":method"),
    (Side::Request, b":path"),
    (Side::Request, b":authority"),
    (Side::Request, b"user-agent"),
    (Side::Request, b"referer"),
    (Side::Request, b"x-forwarded-for"),
    (Side::Request, b"x-request-id"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Request,
    Response,
    Property,
}

pub struct Slot {
    pub side: Side,
    pub name: Vec<u8>,
    pub wanted: bool,
    /// It helps to tell a CORS preflight from other requests.
    pub marks_preflight: bool,
}

impl Slot {
    fn new((side, name): (Side, &[u8])) -> Self {
        Self { side, name: name.into(), wanted: false, marks_preflight: false }
    }
}

pub struct Fields(pub Vec<Slot>);

impl Fields {
    pub fn read_by(policy: &Policy) -> Self {
        // The address stands in for any source that is missing.
        let kinds = policy.sources().iter().map(|source| &source.kind).chain([&SourceKind::Ip]);
        let address_header =
            policy.client_ip.header.iter().map(|name| (Side::Request, name.as_bytes()));
        let cost_headers = (0..policy.rules.len()).flat_map(|rule| policy.cost_headers(rule));
        let cost_headers = cost_headers.map(|name| (Side::Response, name.as_bytes()));

        let mut fields = Self(FIXED.map(Slot::new).into());
        for (side, name) in kinds.map(origin).chain(address_header).chain(cost_headers) {
            fields.slot(side, name).wanted = true;
        }
        for name in PREFLIGHT_HEADERS {
            fields.slot(Side::Request, name).marks_preflight = true;
        }
        fields
    }

    fn slot(&mut self, side: Side, name: &[u8]) -> &mut Slot {
        match self.position(side, name) {
            Some(index) => &mut self.0[index],
            None => self.0.push_mut(Slot::new((side, name))),
        }
    }

    /// The field for a header in any letter case, if the policy reads it or a note needs it.
    pub fn header(&self, side: Side, name: &[u8]) -> Option<Field> {
        let (forwarded_side, forwarded_for) = FIXED[Field::FORWARDED_FOR.0];
        if side == forwarded_side && name.eq_ignore_ascii_case(forwarded_for) {
            return Some(Field::FORWARDED_FOR);
        }
        self.position_among(|slot| slot.wanted || slot.marks_preflight, side, name).map(Field)
    }

    pub fn position(&self, side: Side, name: &[u8]) -> Option<usize> {
        self.position_among(|_| true, side, name)
    }

    #[inline]
    fn position_among(
        &self,
        is_candidate: impl Fn(&Slot) -> bool,
        side: Side,
        name: &[u8],
    ) -> Option<usize> {
        let is_host = side == Side::Request && name.eq_ignore_ascii_case(b"host");
        let name = if is_host { FIXED[Field::HOST.0].1 } else { name };
        self.0.iter().position(|slot| {
            is_candidate(slot) && slot.side == side && slot.name.eq_ignore_ascii_case(name)
        })
    }
}

/// The header or property that a source is read from.
pub fn origin(kind: &SourceKind) -> (Side, &[u8]) {
    match kind.header() {
        Some(name) => (Side::Request, name),
        None => (Side::Property, kind.property().unwrap_or_default()),
    }
}
