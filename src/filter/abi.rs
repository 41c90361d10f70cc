//! The host calls that the SDK lacks, or wraps in a way that allocates or may panic.

use std::ptr::null_mut;

use proxy_wasm::types::{MapType, Status};

use crate::response::Rejection;

const OK: u32 = Status::Ok as u32;
const WASI_MONOTONIC_CLOCK: u32 = 1;

#[link(wasm_import_module = "env")]
unsafe extern "C" {
    fn proxy_get_current_time_nanoseconds(time: *mut u64) -> u32;
    fn proxy_get_header_map_pairs(map: MapType, data: *mut *mut u8, size: *mut usize) -> u32;
    fn proxy_get_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_replace_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_add_header_map_value(
        map: MapType,
        name: *const u8,
        name_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_get_property(
        path: *const u8,
        path_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_set_property(
        path: *const u8,
        path_size: usize,
        value: *const u8,
        value_size: usize,
    ) -> u32;
    fn proxy_call_foreign_function(
        name: *const u8,
        name_size: usize,
        arguments: *const u8,
        arguments_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
    ) -> u32;
    fn proxy_get_shared_data(
        key: *const u8,
        key_size: usize,
        data: *mut *mut u8,
        size: *mut usize,
        cas: *mut u32,
    ) -> u32;
    fn proxy_set_shared_data(
        key: *const u8,
        key_size: usize,
        value: *const u8,
        value_size: usize,
        cas: u32,
    ) -> u32;
    fn proxy_dequeue_shared_queue(queue: u32, data: *mut *mut u8, size: *mut usize) -> u32;
    fn proxy_send_local_response(
        status: u32,
        details: *const u8,
        details_size: usize,
        body: *const u8,
        body_size: usize,
        headers: *const u8,
        headers_size: usize,
        grpc_status: i32,
    ) -> u32;
}

#[link(wasm_import_module = "wasi_snapshot_preview1")]
unsafe extern "C" {
    fn clock_time_get(clock: u32, precision: u64, time: *mut u64) -> u32;
}

// SAFETY, for every call below: the host reads and writes only within the pointers and sizes that
// it is given, and keeps none of them.

fn bytes_from(call: impl FnOnce(*mut *mut u8, *mut usize) -> u32) -> Option<Vec<u8>> {
    let (mut data, mut size) = (null_mut(), 0);
    if call(&mut data, &mut size) != OK {
        return None;
    }
    // SAFETY: the host got exactly `size` bytes from the SDK's allocator, filled them, and gave them up.
    Some(if data.is_null() { Vec::new() } else { unsafe { Vec::from_raw_parts(data, size, size) } })
}

pub fn wall_nanos() -> u64 {
    let mut time = 0;
    unsafe { proxy_get_current_time_nanoseconds(&mut time) };
    time
}

/// Unlike `Instant`, a number that means the same in every VM.
pub fn steady_nanos() -> u64 {
    let mut time = 0;
    unsafe { clock_time_get(WASI_MONOTONIC_CLOCK, 0, &mut time) };
    time
}

/// In the ABI's encoding of pairs.
pub fn request_headers() -> Vec<u8> {
    bytes_from(|data, size| unsafe {
        proxy_get_header_map_pairs(MapType::HttpRequestHeaders, data, size)
    })
    .unwrap_or_default()
}

/// Costs far less than [`request_headers`] when the header is absent.
pub fn has_request_header(name: &[u8]) -> bool {
    let map = MapType::HttpRequestHeaders;
    bytes_from(|data, size| unsafe {
        proxy_get_header_map_value(map, name.as_ptr(), name.len(), data, size)
    })
    .is_some()
}

/// The first line of that name.
pub fn response_header(name: &str) -> Option<Vec<u8>> {
    bytes_from(|data, size| unsafe {
        proxy_get_header_map_value(
            MapType::HttpResponseHeaders,
            name.as_ptr(),
            name.len(),
            data,
            size,
        )
    })
}

pub fn set_response_header(name: &str, value: &[u8]) {
    let map = MapType::HttpResponseHeaders;
    unsafe {
        proxy_replace_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

pub fn add_response_header(name: &str, value: &[u8]) {
    let map = MapType::HttpResponseHeaders;
    unsafe {
        proxy_add_header_map_value(map, name.as_ptr(), name.len(), value.as_ptr(), value.len())
    };
}

pub fn property(path: &[u8]) -> Option<Vec<u8>> {
    bytes_from(|data, size| unsafe { proxy_get_property(path.as_ptr(), path.len(), data, size) })
}

/// Envoy keeps it as the filter state `wasm.NAME`.
pub fn set_property(name: &str, value: &[u8]) {
    unsafe { proxy_set_property(name.as_ptr(), name.len(), value.as_ptr(), value.len()) };
}

/// Makes a property that this plugin sets outlive an internal redirect. `name` is under 128 bytes.
pub fn declare_request_property(name: &str) {
    const FUNCTION: &str = "declare_property";
    // Envoy's `DeclarePropertyArguments` in protobuf: field 1 is the name, and field 5 the life
    // span, where 1 is `DownstreamRequest`.
    let arguments = [&[1 << 3 | 2, name.len() as u8], name.as_bytes(), &[5 << 3, 1]].concat();
    bytes_from(|data, size| unsafe {
        let (name, length) = (FUNCTION.as_ptr(), FUNCTION.len());
        proxy_call_foreign_function(name, length, arguments.as_ptr(), arguments.len(), data, size)
    });
}

pub fn shared_data(key: &[u8]) -> Option<(Vec<u8>, u32)> {
    let mut cas = 0;
    let bytes = bytes_from(|data, size| unsafe {
        proxy_get_shared_data(key.as_ptr(), key.len(), data, size, &mut cas)
    });
    Some((bytes?, cas))
}

/// False only if the token is out of date: no other failure would end by trying again.
pub fn set_shared_data(key: &[u8], value: &[u8], cas: u32) -> bool {
    let status =
        unsafe { proxy_set_shared_data(key.as_ptr(), key.len(), value.as_ptr(), value.len(), cas) };
    status != Status::CasMismatch as u32
}

/// Unlike the SDK's, it tells an empty message from an empty queue.
pub fn dequeue(queue: u32) -> Option<Vec<u8>> {
    bytes_from(|data, size| unsafe { proxy_dequeue_shared_queue(queue, data, size) })
}

/// One reply serves HTTP and gRPC callers alike.
pub fn send_reply(reply: &Rejection, headers: &[u8]) {
    let Rejection { status, grpc_status, body, details, .. } = reply;
    unsafe {
        proxy_send_local_response(
            u32::from(*status),
            details.as_ptr(),
            details.len(),
            body.as_ptr(),
            body.len(),
            headers.as_ptr(),
            headers.len(),
            *grpc_status,
        )
    };
}
