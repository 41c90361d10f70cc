//! Shared data in this process, with the host's rules, for the command-line tool and tests.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Key, SharedData, Version};

/// Room for a copy of a page to gain an entry without moving.
const SPARE_BYTES: usize = 32;

/// Clones share their data, as the workers of a proxy do.
#[derive(Clone, Default)]
pub struct MemoryStore(Rc<RefCell<Vec<Owner>>>);

/// The values whose keys differ only in their number. Indexing by the number's two bytes misses
/// the processor's cache less often than hashing the key would.
struct Owner {
    name: [u8; 12],
    blocks: [Option<Box<[Value; 256]>>; 256],
}

#[derive(Default)]
struct Value {
    bytes: Vec<u8>,
    /// 0 until it is first written.
    version: u32,
}

/// The owner's name, the block, and the place in the block.
fn locate(key: &Key) -> ([u8; 12], usize, usize) {
    let [name @ .., low, high] = key.0;
    (name, high.into(), low.into())
}

impl MemoryStore {
    /// Every key and value, in the order of the keys.
    pub fn dump(&self) -> Vec<(Key, Vec<u8>)> {
        let mut all = Vec::new();
        for owner in self.0.borrow().iter() {
            let mut key = Key([0; 14]);
            key.0[..owner.name.len()].copy_from_slice(&owner.name);
            for (block, high) in owner.blocks.iter().zip(0..=u8::MAX) {
                let values = block.iter().flat_map(|block| block.iter()).zip(0..=u8::MAX);
                all.extend(values.filter(|(value, _)| value.version != 0).map(|(value, low)| {
                    (key.numbered(u16::from_le_bytes([low, high])), value.bytes.clone())
                }));
            }
        }
        all.sort_by_key(|(key, _)| key.0);
        all
    }
}

impl SharedData for MemoryStore {
    fn get(&self, key: &Key) -> (Vec<u8>, Version) {
        let (name, block, place) = locate(key);
        let owners = self.0.borrow();
        let owner = owners.iter().find(|owner| owner.name == name);
        match owner.and_then(|owner| Some(&owner.blocks[block].as_ref()?[place])) {
            Some(value) if value.version != 0 => {
                let mut bytes = Vec::with_capacity(value.bytes.len() + SPARE_BYTES);
                bytes.extend_from_slice(&value.bytes);
                (bytes, Version(value.version))
            }
            _ => (Vec::new(), Version::ABSENT),
        }
    }

    fn swap(&self, key: &Key, bytes: &[u8], version: Version) -> bool {
        let (name, block, place) = locate(key);
        let mut owners = self.0.borrow_mut();
        let owner = owners.iter().position(|owner| owner.name == name);
        let owner = owner.unwrap_or_else(|| add_owner(&mut owners, name));
        let value = &mut owners[owner].blocks[block].get_or_insert_with(empty_block)[place];
        if value.version != 0 && value.version != version.0 {
            return false;
        }
        value.bytes.clear();
        value.bytes.extend_from_slice(bytes);
        value.version = value.version % (u32::MAX - 1) + 1;
        true
    }
}

#[cold]
fn add_owner(owners: &mut Vec<Owner>, name: [u8; 12]) -> usize {
    owners.push(Owner { name, blocks: [const { None }; 256] });
    owners.len() - 1
}

#[cold]
fn empty_block() -> Box<[Value; 256]> {
    Box::new(std::array::from_fn(|_| Value::default()))
}
