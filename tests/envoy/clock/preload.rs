//! A library for `LD_PRELOAD` that takes the wall clock from the file named by `TEST_CLOCK`.
//! libfaketime would do, but Envoy hangs at start under it.
//!
//! The file has two native 64-bit numbers: 1 if the real time is to be added, and milliseconds.

use std::ffi::{CStr, OsStr, c_char, c_int, c_long};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

const CLOCK_REALTIME: c_int = 0;
const SYS_CLOCK_GETTIME: c_long = if cfg!(target_arch = "x86_64") { 228 } else { 113 };

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
    fn getenv(name: *const c_char) -> *const c_char;
}

/// Allocates nothing, because Envoy's allocator reads the clock.
fn setting() -> Option<[i64; 2]> {
    let path = unsafe { CStr::from_ptr(getenv(c"TEST_CLOCK".as_ptr()).as_ref()?) };
    let mut numbers = [[0; 8]; 2];
    File::open(OsStr::from_bytes(path.to_bytes()))
        .ok()?
        .read_exact(numbers.as_flattened_mut())
        .ok()?;
    Some(numbers.map(i64::from_ne_bytes))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int {
    let status = unsafe { syscall(SYS_CLOCK_GETTIME, clock, time.as_mut_ptr()) };
    if clock == CLOCK_REALTIME
        && let Some([running, millis]) = setting()
    {
        let nanos = running * (time[0] * 1_000_000_000 + time[1]) + millis * 1_000_000;
        *time = [nanos / 1_000_000_000, nanos % 1_000_000_000];
    }
    status as c_int
}
