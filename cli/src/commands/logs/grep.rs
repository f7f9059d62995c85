//! Picks the matching lines out of bytes that were cut anywhere.

use regex::bytes::Regex;
use sidelight_proto::v1::Data;

/// A longer line is matched in pieces of this size, as the aggregator does for subscriptions.
const MAX_LINE_BYTES: usize = 128 << 10;

pub(super) struct Grep {
    pattern: Regex,
    line: Vec<u8>,
    line_offset: u64,
}

impl Grep {
    pub(super) fn new(pattern: Regex) -> Self {
        Self { pattern, line: Vec::new(), line_offset: 0 }
    }

    /// The matching lines that this data completes.
    pub(super) fn push(&mut self, data: &Data) -> Vec<Data> {
        if self.line.is_empty() {
            self.line_offset = data.offset;
        }
        let mut matches = Vec::new();
        let mut rest = &data.data[..];
        while !rest.is_empty() {
            let room = &rest[..rest.len().min(MAX_LINE_BYTES - self.line.len())];
            let length =
                room.iter().position(|&byte| byte == b'\n').map_or(room.len(), |newline| newline + 1);
            self.line.extend_from_slice(&rest[..length]);
            rest = &rest[length..];
            if self.line.ends_with(b"\n") || self.line.len() == MAX_LINE_BYTES {
                matches.extend(self.finish_line());
            }
        }
        matches
    }

    /// Ends the line, as a gap or the end of the output does, and gives it if it matches.
    pub(super) fn finish_line(&mut self) -> Option<Data> {
        let text = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let matches_visibly = || {
            text.contains(&0x1b) && self.pattern.is_match(&anstream::adapter::strip_bytes(text).into_vec())
        };
        let matches = !self.line.is_empty() && (self.pattern.is_match(text) || matches_visibly());
        let line = matches.then(|| Data { offset: self.line_offset, data: self.line.clone().into() });
        self.line_offset += self.line.len() as u64;
        self.line.clear();
        line
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_match_wherever_the_bytes_were_cut() {
        let output = b"no\n1 ok\r\n\xff ok\nnot ok!\nlast ok";
        let pattern = Regex::new("ok$").unwrap();
        for size in 1..output.len() {
            let mut grep = Grep::new(pattern.clone());
            let mut lines = Vec::new();
            for (index, chunk) in output.chunks(size).enumerate() {
                lines.extend(grep.push(&Data { offset: (index * size) as u64, data: chunk.to_vec().into() }));
            }
            lines.extend(grep.finish_line());
            let lines: Vec<_> = lines.iter().map(|line| (line.offset, &line.data[..])).collect();
            assert_eq!(lines, [(3, &b"1 ok\r\n"[..]), (9, b"\xff ok\n"), (22, b"last ok")]);
        }
    }

    #[test]
    fn an_endless_line_is_not_held_whole() {
        let mut grep = Grep::new(Regex::new("x").unwrap());
        let pieces = grep.push(&Data { offset: 0, data: vec![b'x'; MAX_LINE_BYTES * 2 + 1].into() });
        assert_eq!((pieces.len(), grep.line.len()), (2, 1));
    }
}
