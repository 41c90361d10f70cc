//! Repeatable randomness.

use std::cell::Cell;
use std::panic;
use std::sync::Once;

use fastrand::Rng;

thread_local! {
    static RUNNING: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Runs `check` with each seed below `count`. A panic, the product's included, names the seed.
pub fn for_seeds(count: u64, mut check: impl FnMut(&mut Rng)) {
    // Wasm does not unwind, so only a hook can speak after a panic.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if let Some(seed) = RUNNING.take() {
                #[cfg(target_family = "wasm")]
                wasm_bindgen_test::console_log!("failed with seed {seed}");
                eprintln!("failed with seed {seed}");
            }
            report(panic);
        }));
    });
    for seed in 0..count {
        RUNNING.set(Some(seed));
        check(&mut Rng::with_seed(seed));
    }
    RUNNING.set(None);
}

/// Draws the same item on 32 and 64 bits, which `Rng::usize` does not.
pub fn index(rng: &mut Rng, length: usize) -> usize {
    rng.u32(..length as u32) as usize
}

pub fn pick<T: Copy>(rng: &mut Rng, items: &[T]) -> T {
    items[index(rng, items.len())]
}

/// Spoils bytes in one of the ways that parsers trip over.
pub fn damage(rng: &mut Rng, bytes: &mut Vec<u8>) {
    let at = index(rng, bytes.len() + 1);
    let run = at..bytes.len().min(at + 1 + index(rng, 12));
    match rng.u8(..7) {
        0 => bytes.truncate(at),
        1 => _ = bytes.drain(run),
        2 => _ = bytes.splice(at..at, (0..rng.u8(1..24)).map(|_| rng.u8(..))),
        3 => bytes[run].fill(pick(rng, &[0, 0x7f, 0x80, 0xff, b'9'])),
        4 => rng.fill(&mut bytes[run]),
        5 => bytes.extend_from_within(at..),
        _ => bytes[run].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}
