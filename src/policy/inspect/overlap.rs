//! How two matches relate. Each answer is "certainly" or "not known to".

use crate::policy::Source;
use crate::policy::matching::{Condition, Match, Ranges, Test};
use crate::policy::pattern::{Pattern, Segment};

/// Whether `wide` holds for every request that `narrow` holds for.
pub fn covers(wide: &Match, narrow: &Match) -> bool {
    wide.conditions.iter().all(|wide| narrow.conditions.iter().any(|narrow| implies(narrow, wide)))
}

/// A condition of `first` that cannot hold together with one of `second`.
pub fn conflict<'a>(first: &'a Match, second: &Match, sources: &[Source]) -> Option<&'a Condition> {
    let others = |one: &Condition| {
        second.conditions.iter().any(|it| !std::ptr::eq(one, it) && excludes(one, it, sources))
    };
    first.conditions.iter().find(|one| others(one))
}

fn implies(narrow: &Condition, wide: &Condition) -> bool {
    match (narrow, wide) {
        (Condition::PathRegex(narrow), Condition::PathRegex(wide)) => {
            narrow.iter().all(|one| wide.iter().any(|other| other.1.text == one.1.text))
        }
        (Condition::Path(_) | Condition::PathRegex(_), Condition::Path(wide)) => narrow
            .patterns()
            .iter()
            .all(|one| wide.patterns().iter().any(|other| encloses(other, one))),
        (Condition::Address(narrow), Condition::Address(wide)) => narrow
            .all()
            .all(|(net, _)| wide.containing(net.network()).any(|(it, _)| it.contains(&net))),
        (Condition::Value(source, narrow), Condition::Value(other, wide)) if source == other => {
            match (narrow, wide) {
                (Test::Present(narrow), Test::Present(wide)) => narrow == wide,
                (_, Test::Present(wide)) => *wide,
                (Test::OneOf(set), _)
                | (Test::Host(set), Test::Host(_))
                | (Test::Contains(set), Test::Contains(_))
                | (Test::Prefix(set, _), Test::Prefix(..)) => {
                    set.members().into_iter().all(|value| wide.accepts(value))
                }
                _ => false,
            }
        }
        _ => false,
    }
}

fn excludes(first: &Condition, second: &Condition, sources: &[Source]) -> bool {
    match (first, second) {
        (Condition::Address(first), Condition::Address(second)) => {
            !starts_in(first, second) && !starts_in(second, first)
        }
        (Condition::Value(source, first), Condition::Value(other, second)) => {
            // A claim may be a list, with one item for each condition.
            let is_absence = |test: &Test| matches!(test, Test::Present(false));
            source == other
                && (!sources[*source].kind.is_verified_claim()
                    || is_absence(first)
                    || is_absence(second))
                && rules_out(first, second).or_else(|| rules_out(second, first)).unwrap_or(false)
        }
        _ => {
            let (first, second) = (first.patterns(), second.patterns());
            !first.is_empty()
                && !second.is_empty()
                && !first.iter().any(|one| second.iter().any(|other| meet(one, other)))
        }
    }
}

fn starts_in(first: &Ranges, second: &Ranges) -> bool {
    first.all().any(|(net, _)| second.containing(net.network()).next().is_some())
}

/// `None` if `first` has too many values to try.
fn rules_out(first: &Test, second: &Test) -> Option<bool> {
    let accepts_any =
        |values: Vec<&[u8]>, test: &Test| values.into_iter().any(|value| test.accepts(value));
    match (first, second) {
        (Test::Present(false), other) => Some(!matches!(other, Test::Present(false))),
        (Test::OneOf(set), _) => Some(!accepts_any(set.members(), second)),
        (Test::Host(one), Test::Host(other)) | (Test::Prefix(one, _), Test::Prefix(other, _)) => {
            Some(!accepts_any(one.members(), second) && !accepts_any(other.members(), first))
        }
        _ => None,
    }
}

fn encloses(wide: &Pattern, narrow: &Pattern) -> bool {
    let fits = match wide.is_prefix {
        true => wide.segments.len() <= narrow.segments.len(),
        false => wide.segments.len() == narrow.segments.len() && !narrow.is_prefix,
    };
    fits && wide
        .segments
        .iter()
        .zip(&narrow.segments)
        .all(|(wide, narrow)| is_param(wide) || wide == narrow)
}

fn meet(first: &Pattern, second: &Pattern) -> bool {
    let reaches = |one: &Pattern, other: &Pattern| {
        one.is_prefix || one.segments.len() >= other.segments.len()
    };
    let mut pairs = first.segments.iter().zip(&second.segments);
    reaches(first, second)
        && reaches(second, first)
        && pairs.all(|(one, other)| is_param(one) || is_param(other) || one == other)
}

fn is_param(segment: &Segment) -> bool {
    matches!(segment, Segment::Param(_))
}
