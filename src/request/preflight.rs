//! Recognises a CORS preflight by its headers.

/// A preflight is an `OPTIONS` with this header and `Origin`.
pub const REQUEST_METHOD: &[u8] = b"access-control-request-method";

/// Every header that says whether a request is a preflight.
pub const PREFLIGHT_HEADERS: [&[u8]; 7] = [
    b":method",
    b"origin",
    REQUEST_METHOD,
    b"content-length",
    b"transfer-encoding",
    b"authorization",
    b"cookie",
];

/// Whether the headers are those of a preflight. Browsers send none with credentials or a body.
pub fn has_preflight_headers(headers: &[(&[u8], &[u8])]) -> bool {
    let mut signs = [false; 3];
    for &(name, value) in headers {
        match name {
            b":method" => signs[0] = value == b"OPTIONS",
            b"origin" => signs[1] = true,
            REQUEST_METHOD => signs[2] = true,
            b"content-length" if value == b"0" => {}
            b"content-length" | b"transfer-encoding" | b"authorization" | b"cookie" => {
                return false;
            }
            _ => {}
        }
    }
    signs == [true; 3]
}
