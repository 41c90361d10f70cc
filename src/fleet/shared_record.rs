//! A struct that all of a proxy's workers share.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::{Key, SharedData};

/// Changes the record atomically, and returns it. `change` runs again if another worker writes
/// first. An absent or damaged record has its default value.
pub fn update<T>(shared: &impl SharedData, key: &Key, change: &mut dyn FnMut(&mut T)) -> T
where
    T: Copy + Default + PartialEq + Serialize + DeserializeOwned,
{
    loop {
        let (bytes, version) = shared.get(key);
        let before = postcard::from_bytes(&bytes).unwrap_or_default();
        let mut after = before;
        change(&mut after);
        if after == before || shared.swap(key, &to_bytes(&after, bytes.len()), version) {
            return after;
        }
    }
}

/// `size` is a guess, which saves growing the buffer.
pub fn to_bytes(value: &impl Serialize, size: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size + 32);
    // Writing to a vector cannot fail.
    _ = postcard::to_extend(value, &mut bytes);
    bytes
}
