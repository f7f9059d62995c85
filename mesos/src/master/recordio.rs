//! Splits a RecordIO stream: each record is its length in decimal, a newline, and that many bytes.

use bytes::{Buf, Bytes, BytesMut};

use crate::http::Problem;

/// The digits of the largest 64-bit number, and a newline.
const MAX_HEADER_BYTES: usize = 21;

pub(super) struct Decoder {
    buffer: BytesMut,
    max_record_bytes: usize,
}

impl Decoder {
    pub(super) fn new(max_record_bytes: usize) -> Self {
        Self { buffer: BytesMut::new(), max_record_bytes }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next record, once all of it has been pushed.
    pub(super) fn next_record(&mut self) -> Result<Option<Bytes>, Problem> {
        let Some((digits, length)) = self.header()? else { return Ok(None) };
        if self.buffer.len() <= digits + length {
            return Ok(None);
        }
        self.buffer.advance(digits + 1);
        // The record takes the allocation with it, so that a large first one is not held for ever.
        let record = self.buffer.split_to(length).freeze();
        if length > self.buffer.len() {
            self.buffer = BytesMut::from(&self.buffer[..]);
        }
        Ok(Some(record))
    }

    /// The length of the next record, which is then to be taken in parts.
    pub(super) fn begin_record(&mut self) -> Result<Option<usize>, Problem> {
        Ok(self.header()?.map(|(digits, length)| {
            self.buffer.advance(digits + 1);
            length
        }))
    }

    /// Up to so many of the bytes that have been pushed.
    pub(super) fn next_part(&mut self, most: usize) -> Bytes {
        self.buffer.split_to(most.min(self.buffer.len())).freeze()
    }

    /// The number of digits in the next header, and the length that it gives.
    fn header(&self) -> Result<Option<(usize, usize)>, Problem> {
        let header = &self.buffer[..self.buffer.len().min(MAX_HEADER_BYTES)];
        let digits = header.iter().take_while(|byte| byte.is_ascii_digit()).count();
        match header.get(digits) {
            Some(b'\n') => {}
            None if digits < MAX_HEADER_BYTES => return Ok(None),
            _ => return Err(Problem::NotMesos),
        }
        let length: usize =
            String::from_utf8_lossy(&header[..digits]).parse().map_err(|_| Problem::NotMesos)?;
        if length > self.max_record_bytes {
            return Err(Problem::TooLarge(self.max_record_bytes));
        }
        Ok(Some((digits, length)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_need_not_line_up_with_chunks() {
        let stream = b"3\na\nb0\n12\n123456789012";
        for size in 1..=stream.len() {
            let (mut decoder, mut records) = (Decoder::new(12), Vec::new());
            for chunk in stream.chunks(size) {
                decoder.push(chunk);
                records.extend(std::iter::from_fn(|| decoder.next_record().unwrap()));
            }
            assert_eq!(records, ["a\nb", "", "123456789012"]);
        }
    }

    #[test]
    fn a_bad_length_is_refused_before_its_record_arrives() {
        for (stream, problem) in [
            ("13\n", Problem::TooLarge(12)),
            ("<html>", Problem::NotMesos),
            ("\n", Problem::NotMesos),
            ("99999999999999999999\n", Problem::NotMesos),
            ("000000000000000000000", Problem::NotMesos),
        ] {
            let mut decoder = Decoder::new(12);
            decoder.push(stream.as_bytes());
            assert_eq!(decoder.next_record(), Err(problem), "{stream}");
        }
    }
}
