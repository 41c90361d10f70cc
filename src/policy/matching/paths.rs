//! Finds which of many patterns a path matches.

use rustc_hash::FxHashMap;

use super::{FEW, Ids, slot};
use crate::policy::pattern::{Pattern, Segment};
use crate::request::path::segments;

/// The value of `path` or `path_prefix`.
pub(in crate::policy) struct Paths {
    patterns: Box<[Pattern]>,
    tree: Option<Box<PathTree>>,
}

impl Paths {
    pub fn new(patterns: Vec<Pattern>) -> Self {
        let tree = (patterns.len() > FEW).then(|| {
            let mut tree = Box::<PathTree>::default();
            patterns.iter().zip(0..).for_each(|(pattern, id)| tree.insert(pattern, id));
            tree
        });
        Self { patterns: patterns.into(), tree }
    }

    pub fn patterns(&self) -> &[Pattern] {
        &self.patterns
    }

    /// The first pattern that matches.
    pub fn find(&self, path: &[u8]) -> Option<&Pattern> {
        let Some(tree) = &self.tree else {
            return self.patterns.iter().find(|pattern| pattern.matches(path));
        };
        let mut ids = Ids::new();
        tree.candidates(path, &mut ids);
        ids.sort_unstable();
        ids.iter().map(|&id| &self.patterns[id as usize]).find(|pattern| pattern.matches(path))
    }
}

/// Patterns by segment. The first node is the root.
#[derive(Default)]
pub(super) struct PathTree {
    nodes: Vec<Node>,
    /// From a node and a literal segment to the next node.
    edges: FxHashMap<u64, u32>,
}

#[derive(Default)]
struct Node {
    after_param: Option<u32>,
    has_edges: bool,
    whole: Vec<u32>,
    prefixes: Vec<u32>,
}

impl PathTree {
    pub fn insert(&mut self, pattern: &Pattern, id: u32) {
        if self.is_empty() {
            self.nodes.push(Node::default());
        }
        let mut at = 0;
        for segment in &pattern.segments {
            let fresh = self.nodes.len() as u32;
            at = match segment {
                Segment::Param(_) => *self.nodes[at].after_param.get_or_insert(fresh),
                Segment::Literal(text) => {
                    self.nodes[at].has_edges = true;
                    *self.edges.entry(slot(at, text)).or_insert(fresh)
                }
            } as usize;
            if at == self.nodes.len() {
                self.nodes.push(Node::default());
            }
        }
        let node = &mut self.nodes[at];
        if pattern.is_prefix { &mut node.prefixes } else { &mut node.whole }.push(id);
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// Adds the ids of all the patterns that match, and perhaps of others.
    pub fn candidates(&self, path: &[u8], out: &mut Ids) {
        if let Some(rest) = segments(path) {
            self.walk(0, rest, out);
        }
    }

    fn walk<'a>(
        &self,
        mut at: usize,
        mut rest: impl Iterator<Item = &'a [u8]> + Clone,
        out: &mut Ids,
    ) {
        while let Some(node) = self.nodes.get(at) {
            node.prefixes.iter().for_each(|&id| out.push(id));
            let Some(segment) = rest.next() else {
                return node.whole.iter().for_each(|&id| out.push(id));
            };
            let literal = node.has_edges.then(|| self.edges.get(&slot(at, segment))).flatten();
            at = match (literal, node.after_param) {
                (Some(&literal), Some(param)) => {
                    self.walk(param as usize, rest.clone(), out);
                    literal
                }
                (Some(&next), None) | (None, Some(next)) => next,
                (None, None) => return,
            } as usize;
        }
    }
}
