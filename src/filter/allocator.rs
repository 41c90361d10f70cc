//! The system's allocator, behind a cache of the last block freed in each size.
//!
//! A request allocates the same few blocks as the one before it: its context, and whatever the host
//! hands over. Taking those from the cache keeps the allocator's code out of the usual path.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

const STEP: usize = 32;
const SIZES: usize = 160;
const ALIGN: usize = 8;

#[global_allocator]
static ALLOCATOR: Recycler = Recycler([const { AtomicPtr::new(null_mut()) }; SIZES]);

struct Recycler([AtomicPtr<u8>; SIZES]);

impl Recycler {
    /// The place for blocks of this layout, if they have one, and the layout to ask the system for.
    fn class(&self, layout: Layout) -> (Option<&AtomicPtr<u8>>, Layout) {
        let index = (layout.size() - 1) / STEP;
        match self.0.get(index).filter(|_| layout.align() <= ALIGN) {
            // SAFETY: the size is small, and the alignment a power of two.
            Some(place) => (Some(place), unsafe {
                Layout::from_size_align_unchecked((index + 1) * STEP, ALIGN)
            }),
            None => (None, layout),
        }
    }
}

// SAFETY: each block comes from the system with the layout of its class, and goes back with it. A
// block is in the cache only from `dealloc` until the next `alloc` of that class.
unsafe impl GlobalAlloc for Recycler {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (place, layout) = self.class(layout);
        let cached = place.map_or(null_mut(), |place| place.swap(null_mut(), Relaxed));
        if cached.is_null() { unsafe { System.alloc(layout) } } else { cached }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let (place, layout) = self.class(layout);
        let displaced = place.map_or(block, |place| place.swap(block, Relaxed));
        if !displaced.is_null() {
            unsafe { System.dealloc(displaced, layout) }
        }
    }
}
