//! Keeping a request's usual path short in machine code.
//!
//! Envoy runs so much code between two requests that the filter's is never in the processor's
//! caches, and V8 scatters functions over memory. So what a request costs is the pages of code that
//! it touches. The usual path is inlined into a few functions, and everything else is set aside.

/// Runs `work` in a function of its own, away from the caller's code.
#[cold]
#[inline(never)]
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    work()
}
