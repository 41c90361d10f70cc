//! The lines of a log: a file or standard input, plain or gzip.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::format::Skip;

pub const MAX_LINE_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 128 << 10;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub fn is_standard_input(path: &Path) -> bool {
    path == Path::new("-")
}

pub struct Lines {
    reader: BufReader<Box<dyn Read>>,
    /// How much of the reader's buffer is the last line.
    lent: usize,
    line: Vec<u8>,
}

impl Lines {
    pub fn open(path: &Path, progress: &ProgressBar) -> io::Result<Self> {
        let source: Box<dyn Read> = if is_standard_input(path) {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut source = progress.wrap_read(source);
        let mut start = Vec::new();
        source.by_ref().take(GZIP_MAGIC.len() as u64).read_to_end(&mut start)?;
        let is_gzip = start == GZIP_MAGIC;
        let whole = io::Cursor::new(start).chain(source);
        let text: Box<dyn Read> = if is_gzip {
            Box::new(MultiGzDecoder::new(BufReader::with_capacity(BUFFER_BYTES, whole)))
        } else {
            Box::new(whole)
        };
        Ok(Self { reader: BufReader::with_capacity(BUFFER_BYTES, text), lent: 0, line: Vec::new() })
    }

    /// The next line, without its ending. Space at its end may belong to a part of a longer line.
    #[inline]
    pub fn next(&mut self) -> io::Result<Option<Result<&[u8], Skip>>> {
        self.reader.consume(std::mem::take(&mut self.lent));
        // Nearly every line is whole in the buffer, and need not be copied.
        let buffer = self.reader.buffer();
        if let Some(end) = memchr::memchr2(b'\n', b'\r', buffer)
            && let Some(ending) =
                [&b"\n"[..], b"\r\n"].into_iter().find(|it| buffer[end..].starts_with(it))
        {
            self.lent = end + ending.len();
            return Ok(Some(Ok(trim(&self.reader.buffer()[..end]))));
        }

        self.line.clear();
        let mut bounded = self.reader.by_ref().take(MAX_LINE_BYTES as u64 + 1);
        if bounded.read_until(b'\n', &mut self.line)? == 0 {
            return Ok(None);
        }
        if self.line.len() > MAX_LINE_BYTES && !self.line.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
            return Ok(Some(Err(Skip::TooLong)));
        }
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let line = trim(line.strip_suffix(b"\r").unwrap_or(line));
        Ok(Some(if line.trim_ascii_end().contains(&b'\r') {
            Err(Skip::CarriageReturn)
        } else {
            Ok(line)
        }))
    }
}

/// Any line may have a byte-order mark, because files that were joined keep theirs.
fn trim(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_start()
}
