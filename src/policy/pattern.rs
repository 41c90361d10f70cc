//! A path as a policy writes it: a whole path, a prefix or a template.

use std::sync::Arc;

use crate::request::path::segments;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Segment {
    /// In lower case.
    Literal(Box<[u8]>),
    /// Any segment that is not empty.
    Param(Box<str>),
}

/// One spelling of a path in the policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pattern {
    /// As written: the value of the source `pattern`.
    pub text: Arc<str>,
    pub segments: Box<[Segment]>,
    pub is_prefix: bool,
}

impl Pattern {
    pub fn matches(&self, path: &[u8]) -> bool {
        let Some(mut given) = segments(path) else { return false };
        self.segments.iter().all(|segment| match (segment, given.next()) {
            (Segment::Literal(literal), Some(given)) => **literal == *given,
            (Segment::Param(_), Some(given)) => !given.is_empty(),
            (_, None) => false,
        }) && (self.is_prefix || given.next().is_none())
    }

    pub fn position_of(&self, name: &str) -> Option<usize> {
        self.segments.iter().position(|it| matches!(it, Segment::Param(param) if **param == *name))
    }

    pub fn param<'a>(&self, name: &str, path: &'a [u8]) -> Option<&'a [u8]> {
        segments(path)?.nth(self.position_of(name)?)
    }
}
