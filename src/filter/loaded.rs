//! Which policies are loaded in this VM.

use std::cell::{Cell, RefCell};

use crate::digest::Digest;

thread_local! {
    static LOADED: RefCell<Vec<Digest>> = const { RefCell::new(Vec::new()) };
    static HAS_SEVERAL_NAMES: Cell<bool> = const { Cell::new(false) };
}

/// Whether two different policies may meet in one filter chain.
pub fn has_several_policies() -> bool {
    HAS_SEVERAL_NAMES.get()
}

/// Lists a policy as loaded for as long as this lives.
pub struct LoadedPolicy(Digest);

impl LoadedPolicy {
    pub fn new(policy: Digest) -> Self {
        update_loaded(|loaded| loaded.push(policy));
        Self(policy)
    }

    /// Whether another policy of the same name is loaded, as during a policy push.
    pub fn may_be_replaced(&self) -> bool {
        LOADED.with_borrow(|loaded| loaded.iter().filter(|id| **id == self.0).count() > 1)
    }
}

impl Drop for LoadedPolicy {
    fn drop(&mut self) {
        update_loaded(|loaded| {
            if let Some(index) = loaded.iter().position(|id| *id == self.0) {
                loaded.swap_remove(index);
            }
        });
    }
}

fn update_loaded(change: impl FnOnce(&mut Vec<Digest>)) {
    LOADED.with_borrow_mut(|loaded| {
        change(loaded);
        HAS_SEVERAL_NAMES.set(loaded.iter().any(|id| *id != loaded[0]));
    });
}
