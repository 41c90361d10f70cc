//! Shared data in this process, with the host's rules, for the command-line tool and tests.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::{Key, SharedData, Version};

/// Clones share their data, as the workers of a proxy do.
#[derive(Clone, Default)]
pub struct MemoryStore(Rc<RefCell<FxHashMap<Key, Value>>>);

#[derive(Default)]
struct Value {
    bytes: Vec<u8>,
    version: u32,
}

impl MemoryStore {
    /// Every key and value, in the order of the keys.
    pub fn dump(&self) -> Vec<(Key, Vec<u8>)> {
        let mut all: Vec<_> =
            self.0.borrow().iter().map(|(key, value)| (*key, value.bytes.clone())).collect();
        all.sort_by_key(|(key, _)| key.0);
        all
    }
}

impl SharedData for MemoryStore {
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        match self.0.borrow().get(key) {
            Some(value) => (value.bytes.clone(), Version(value.version)),
            None => (Vec::new(), Version::ABSENT),
        }
    }

    fn swap(&self, key: &Key, bytes: &[u8], version: Version) -> bool {
        let mut data = self.0.borrow_mut();
        let value = data.entry(*key).or_default();
        if value.version != 0 && value.version != version.0 {
            return false;
        }
        value.bytes.clear();
        value.bytes.extend_from_slice(bytes);
        value.version = value.version % (u32::MAX - 1) + 1;
        true
    }
}
