//! Rejections for gRPC, gRPC-Web and Connect callers. The HTTP body becomes the error's message.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Headers, Rejection, escape};
use crate::policy::Template;
use crate::request::{Request, fields};
use crate::time::SECOND;

pub(super) const INVALID_ARGUMENT: i32 = 3;
pub(super) const RESOURCE_EXHAUSTED: i32 = 8;
pub(super) const UNAVAILABLE: i32 = 14;

const GRPC_WEB_TRAILERS: u8 = 0x80;
const CONNECT_END_OF_STREAM: u8 = 0x02;

/// How a caller expects to be told of an error. `codec` is empty, or such as `+proto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol<'a> {
    Http,
    Grpc,
    GrpcWeb { codec: &'a [u8], is_text: bool },
    ConnectUnary,
    ConnectStream { codec: &'a [u8] },
}

impl<'a> Protocol<'a> {
    #[inline(never)]
    pub fn of(request: &'a impl Request) -> Self {
        let (mut content_type, mut target) = (&b""[..], &b""[..]);
        let (mut accepts_text, mut is_connect, mut is_get) = (false, false, false);
        for (name, value) in request.headers() {
            match name {
                b"content-type" => content_type = value,
                b":path" => target = value,
                b":method" => is_get = value == b"GET",
                b"accept" => accepts_text = codec(value, "application/grpc-web-text").is_some(),
                b"connect-protocol-version" => is_connect = true,
                // Envoy's `grpc_json_transcoder` has made a gRPC call of a plain request.
                b"x-envoy-original-method" => return Self::Http,
                _ => {}
            }
        }
        if codec(content_type, "application/grpc").is_some() {
            Self::Grpc
        } else if let Some(codec) = codec(content_type, "application/grpc-web") {
            Self::GrpcWeb { codec, is_text: accepts_text }
        } else if let Some(codec) = codec(content_type, "application/grpc-web-text") {
            Self::GrpcWeb { codec, is_text: true }
        } else if let Some(codec) = codec(content_type, "application/connect") {
            Self::ConnectStream { codec }
        } else if is_connect
            || is_get && fields::query_values(target, b"connect").any(|version| version == b"v1")
        {
            Self::ConnectUnary
        } else {
            Self::Http
        }
    }
}

/// The `+CODEC`, if any, of a value that names this media type. It is sent back to the caller, so it
/// stops short of anything that could name another type.
#[inline(never)]
fn codec<'a>(value: &'a [u8], media_type: &str) -> Option<&'a [u8]> {
    let (start, rest) = value.split_at_checked(media_type.len())?;
    let is_in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+-._".contains(byte);
    let codec = &rest[..rest.iter().take_while(is_in_name).count()];
    (start.eq_ignore_ascii_case(media_type.as_bytes()) && matches!(codec, [] | [b'+', ..]))
        .then_some(codec)
}

impl Rejection {
    /// Turns an HTTP reply into the protocol's form of the same error, with its content type.
    /// `own` are the headers that the rule writes itself.
    #[inline(never)]
    pub(super) fn translate(
        &mut self,
        protocol: Protocol,
        own: &[(String, Template)],
        headers: &mut impl Headers,
    ) {
        let (media_type, codec) = match protocol {
            Protocol::Http => return,
            // Envoy would do this for a call that came as gRPC, but not for one that its `grpc_web`
            // or `connect_grpc_bridge` filter has translated.
            Protocol::Grpc => {
                self.grpc_trailers(own, &mut |name, value| headers.set(name, value.as_bytes()));
                self.status = 200;
                return self.body.clear();
            }
            // A browser lets a page of another origin read the body, but few of the headers.
            Protocol::GrpcWeb { codec, is_text } => {
                let mut lines = String::new();
                self.grpc_trailers(own, &mut |name, value| {
                    lines += &[name, ": ", value, "\r\n"].concat();
                });
                self.body = lines.into();
                self.envelop(GRPC_WEB_TRAILERS);
                if is_text {
                    self.body = BASE64_STANDARD.encode(&self.body).into();
                }
                (if is_text { "grpc-web-text" } else { "grpc-web" }, codec)
            }
            Protocol::ConnectUnary => {
                self.write_connect_error("", "");
                ("json", &b""[..])
            }
            Protocol::ConnectStream { codec } => {
                self.write_connect_error(r#"{"error":"#, "}");
                self.envelop(CONNECT_END_OF_STREAM);
                ("connect", codec)
            }
        };
        headers.set("content-type", &[b"application/", media_type.as_bytes(), codec].concat());
    }

    #[inline(never)]
    fn grpc_trailers(&self, own: &[(String, Template)], write: &mut dyn FnMut(&str, &str)) {
        // Clients read 32 bits, and a negative number tells them not to retry.
        let millis = |seconds: u64| seconds.saturating_mul(SECOND.0).min(i32::MAX as u64);
        let [mut status, mut pushback] = [itoa::Buffer::new(); 2];
        for (name, value) in [
            ("grpc-status", status.format(self.grpc_status as u64)),
            ("grpc-message", &escape::grpc_message(&self.body)),
            (
                "grpc-retry-pushback-ms",
                self.retry_after.map_or("-1", |it| pushback.format(millis(it))),
            ),
        ] {
            if own.iter().all(|(own, _)| own != name) {
                write(name, value);
            }
        }
    }

    #[inline(never)]
    fn write_connect_error(&mut self, before: &str, after: &str) {
        let code;
        (self.status, code) = match self.grpc_status {
            INVALID_ARGUMENT => (400, "invalid_argument"),
            UNAVAILABLE => (503, "unavailable"),
            _ => (429, "resource_exhausted"),
        };
        let message = escape::json(std::str::from_utf8(&self.body).unwrap_or_default());
        let parts = [before, r#"{"code":""#, code, r#"","message":""#, &message, r#""}"#, after];
        self.body = parts.concat().into();
    }

    /// Makes the body the only frame of a stream, which has the status 200 however it ends.
    #[inline(never)]
    fn envelop(&mut self, flags: u8) {
        let length = (self.body.len() as u32).to_be_bytes();
        (self.status, self.body) = (200, [&[flags][..], &length, &self.body].concat());
    }
}
