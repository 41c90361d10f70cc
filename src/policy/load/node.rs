//! A place in the policy, and the ways to read what is there.
//!
//! A reader that finds a problem reports it and returns `None`. Its caller goes on, so that one pass
//! finds every problem.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::Write;

use rustc_hash::FxHashSet;

use super::field::{Field, Words, words};
use super::json::Json;
use crate::policy::Problem;

/// The place of a problem with the policy as a whole.
pub const ROOT: &str = "policy";

const MAX_PROBLEMS: usize = 200;

/// The longest name of a policy, rule, header and the like, in bytes.
pub const MAX_NAME: usize = 256;

/// The most that the parts which grow when they are compiled may take together, in each worker.
const MAX_COMPILED_BYTES: usize = 256 << 20;

/// What is gathered while a policy is read.
#[derive(Default)]
pub struct Findings {
    pub problems: RefCell<Vec<Problem>>,
    compiled_bytes: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub json: &'a Json<'a>,
    parent: Option<(&'a Node<'a>, Step<'a>)>,
    findings: &'a Findings,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Field(&'a str),
    Item(usize),
}

impl<'a> Node<'a> {
    pub fn root(json: &'a Json<'a>, findings: &'a Findings) -> Self {
        Self { json, parent: None, findings }
    }

    pub fn place(&self) -> String {
        let Some((parent, step)) = self.parent else { return ROOT.into() };
        let is_top = parent.parent.is_none();
        let mut place = if is_top { String::new() } else { parent.place() };
        let is_plain = |name: &str| {
            (1..40).contains(&name.len())
                && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"_$-".contains(&it))
        };
        let _ = match step {
            Step::Item(index) => write!(place, "[{index}]"),
            Step::Field(name) if !is_plain(name) => write!(place, "[{}]", quoted(name)),
            Step::Field(name) => write!(place, "{}{name}", if is_top { "" } else { "." }),
        };
        place
    }

    pub fn report(&self, message: &str) {
        let mut problems = self.findings.problems.borrow_mut();
        if problems.len() < MAX_PROBLEMS {
            problems.push(Problem { place: self.place(), message: message.into() });
        } else if problems.len() == MAX_PROBLEMS {
            let message = format!("only the first {MAX_PROBLEMS} problems are listed");
            problems.push(Problem { place: ROOT.into(), message });
        }
    }

    pub fn refuse<T>(&self, message: &str) -> Option<T> {
        self.report(message);
        None
    }

    /// Counts memory that the compiled policy will take. The first place that goes past the total is
    /// reported.
    pub fn reserve(&self, bytes: usize) -> Option<()> {
        let before = self.findings.compiled_bytes.get();
        let total = before.saturating_add(bytes);
        self.findings.compiled_bytes.set(total);
        if before <= MAX_COMPILED_BYTES && total > MAX_COMPILED_BYTES {
            self.report(
                "with this, the policy's regexes, paths and responses take more than 256MiB of memory together; \
                 use fewer or smaller ones, and in a regex avoid large counts such as {1000} and write groups as (?:…)",
            );
        }
        (total <= MAX_COMPILED_BYTES).then_some(())
    }

    /// For skipping a check that an earlier problem would make misleading.
    pub fn problem_count(&self) -> usize {
        self.findings.problems.borrow().len()
    }

    pub fn expected<T>(&self, what: &str) -> Option<T> {
        self.refuse(&self.mismatch(what))
    }

    fn mismatch(&self, what: &str) -> String {
        let found = match self.json {
            Json::Null => "no value".into(),
            Json::List(_) => "a list".into(),
            Json::Object(_) => "an object".into(),
            Json::Text(text) => quoted(text),
            _ => self.scalar().unwrap_or_default().into(),
        };
        format!("expected {what}, found {found}")
    }

    fn child(&'a self, json: &'a Json<'a>, step: Step<'a>) -> Self {
        Self { json, parent: Some((self, step)), findings: self.findings }
    }

    pub fn is_object(&self) -> bool {
        matches!(self.json, Json::Object(_))
    }

    /// The fields of an object whose names are the user's own.
    pub fn entries(&'a self) -> Vec<(&'a str, Self)> {
        let Json::Object(entries) = self.json else {
            return self.expected("an object").unwrap_or_default();
        };
        let mut seen = FxHashSet::default();
        let mut nodes = Vec::with_capacity(entries.len());
        for (name, json) in entries {
            let name = name.as_str().unwrap_or_default();
            let node = self.child(json, Step::Field(name));
            if entries.len() > 1 && !seen.insert(name) {
                node.report("is given twice; keep one");
            } else {
                nodes.push((name, node));
            }
        }
        nodes
    }

    /// The fields that `known` lists, in that order. Any other is a problem.
    pub fn fields<const N: usize>(&'a self, known: &[Field]) -> [Option<Self>; N] {
        let mut found = [None; N];
        self.find_fields(known, &mut found);
        found
    }

    fn find_fields(&'a self, known: &[Field], found: &mut [Option<Self>]) {
        let mut misspelt = Vec::new();
        for (name, node) in self.entries() {
            match known.iter().position(|field| field.name == name) {
                Some(at) => found[at] = Some(node),
                None if self.problem_count() > MAX_PROBLEMS => {}
                None => {
                    let names: Vec<_> = known.iter().map(|field| field.name).collect();
                    node.report(&format!("unknown field; {}", suggestion(name, &names)));
                    misspelt.extend(nearest(name, &names));
                }
            }
        }
        for (Field { name, is_required, .. }, node) in known.iter().zip(found) {
            if *is_required && node.is_none() && self.is_object() && !misspelt.contains(name) {
                self.report(&format!("`{name}` is required; add it"));
            }
        }
    }

    /// The items of a list. A single value is a list of one.
    pub fn items(&'a self) -> Vec<Self> {
        match self.json {
            Json::List(items) => items
                .iter()
                .enumerate()
                .map(|(at, json)| self.child(json, Step::Item(at)))
                .collect(),
            _ => vec![*self],
        }
    }

    /// The items of a list of alternatives.
    pub fn alternatives(&'a self) -> Vec<Self> {
        let items = self.items();
        if items.is_empty() {
            self.report("an empty list matches nothing; add an item, or remove the field");
        }
        items
    }

    pub fn items_up_to(&'a self, most: usize) -> Vec<Self> {
        let items = self.items();
        if items.len() <= most {
            return items;
        }
        self.report(&format!("has {} items, and the most allowed is {most}", items.len()));
        Vec::new()
    }

    fn scalar(&self) -> Option<Cow<'a, str>> {
        match self.json {
            Json::Text(text) => Some(Cow::Borrowed(text)),
            Json::Bool(flag) => Some(if *flag { "true" } else { "false" }.into()),
            Json::Integer(number) => Some(number.to_string().into()),
            Json::Float(number) => Some(number.to_string().into()),
            _ => None,
        }
    }

    /// A string. A number or boolean stands for its text, since YAML needs no quotes around those.
    pub fn text(&self) -> Option<Cow<'a, str>> {
        self.scalar().or_else(|| self.expected("a string"))
    }

    pub fn name(&self) -> Option<String> {
        let name = self.text()?;
        match name_fault(&name) {
            Some(fault) => self.refuse(&fault),
            None => Some(name.into()),
        }
    }

    pub fn flag(&self) -> Option<bool> {
        self.choice(&words!("false" => false, "true" => true))
    }

    /// A number, with or without quotes.
    pub fn as_number(&self) -> Option<f64> {
        match self.json {
            Json::Integer(number) => Some(*number as f64),
            Json::Float(number) => Some(*number),
            Json::Text(text) => text.trim().parse().ok().filter(|it: &f64| it.is_finite()),
            _ => None,
        }
    }

    pub fn integer(&self, least: u64, most: u64) -> Option<u64> {
        let is_valid = |it: &f64| it.fract() == 0.0 && (least as f64..=most as f64).contains(it);
        let number = self.as_number().filter(is_valid).map(|number| number as u64);
        number.or_else(|| self.expected(&format!("a whole number from {least} to {most}")))
    }

    /// The meaning of this word, which may be in any letter case and have `-`, `_` or neither.
    pub fn choice<T: Copy>(&self, words: &Words<T>) -> Option<T> {
        Some(words.values[self.position_among(words.names)?])
    }

    fn position_among(&self, names: &[&str]) -> Option<usize> {
        let text = self.text()?;
        let word = folded(&text);
        names.iter().position(|name| folded(name) == word).or_else(|| {
            self.refuse(&format!("unknown value {}; {}", quoted(&text), suggestion(&text, names)))
        })
    }
}

pub fn name_fault(name: &str) -> Option<String> {
    if name.trim().is_empty() {
        Some("a name cannot be empty".into())
    } else if name.len() > MAX_NAME {
        Some(format!("a name may have at most {MAX_NAME} bytes; shorten it"))
    } else if name.contains(char::is_control) {
        Some(format!("{} has a control character; remove it", quoted(name)))
    } else {
        None
    }
}

/// A user's text for a message: in quotes, on one line, and short.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 80;
    let mut out = String::from('"');
    for character in text.chars().take(SHOWN) {
        if character.is_control() || character == '"' {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out + if text.chars().nth(SHOWN).is_some() { "…\"" } else { "\"" }
}

fn folded(word: &str) -> String {
    word.chars()
        .filter(|it| !matches!(it, '_' | '-' | ' '))
        .map(|it| it.to_ascii_lowercase())
        .take(64)
        .collect()
}

/// The known word that `word` is most likely a slip for.
pub fn nearest<'k>(word: &str, known: &[&'k str]) -> Option<&'k str> {
    let word = folded(word);
    let distances = known.iter().filter_map(|&name| {
        let other = folded(name);
        let distance = strsim::osa_distance(&word, &other);
        let overlaps =
            word.len().min(other.len()) > 2 && (other.contains(&word) || word.contains(&other));
        (distance <= other.len().div_ceil(3) || overlaps).then_some((distance, name))
    });
    distances.min_by_key(|&(distance, _)| distance).map(|(_, name)| name)
}

pub fn suggestion(word: &str, known: &[&str]) -> String {
    match nearest(word, known) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("use one of `{}`", known.join("`, `")),
    }
}
