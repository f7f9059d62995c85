//! Reads one file, plain or gzipped, and keeps the mark of how far it has come.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, Take};
use std::os::unix::fs::{FileExt, MetadataExt};

use flate2::read::MultiGzDecoder;
use xxhash_rust::xxh3::xxh3_64;

use super::checkpoint::{FileId, Mark, modified_ns};

const HEAD_BYTES: u64 = 256;
pub(super) const TAIL_BYTES: u64 = 2048;

/// A tail whose last so many bytes also come earlier in it counts as repeating.
const REPEAT_BYTES: usize = 256;

/// The most that one call decompresses only to skip it, so that other files are not starved.
const MAX_SKIP_BYTES: u64 = 1 << 20;

/// A gzip file is taken for damaged if a read uses this much more of it than twice what it yields.
/// One made of empty blocks would otherwise hold up every other file.
const GZIP_SLACK_BYTES: u64 = 256 << 10;

pub(super) struct FileReader {
    file: File,
    decoder: Option<Box<MultiGzDecoder<Take<File>>>>,
    /// Why unpacking failed. The bytes before the damage are given first.
    damage: Option<io::Error>,
    id: FileId,
    position: u64,
    modified_ns: i64,
    head: Vec<u8>,
    tail: Vec<u8>,
}

impl FileReader {
    pub(super) fn new(file: File, gzipped: bool) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let packed = gzipped.then(|| file.try_clone()).transpose()?;
        Ok(Self {
            decoder: packed.map(|packed| Box::new(MultiGzDecoder::new(packed.take(GZIP_SLACK_BYTES)))),
            file,
            damage: None,
            id: FileId::of(&metadata),
            position: 0,
            modified_ns: modified_ns(&metadata),
            head: Vec::new(),
            tail: Vec::new(),
        })
    }

    pub(super) fn id(&self) -> FileId {
        self.id
    }

    pub(super) fn position(&self) -> u64 {
        self.position
    }

    pub(super) fn is_gzipped(&self) -> bool {
        self.decoder.is_some()
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub(super) fn mark(&self) -> Mark {
        Mark {
            id: self.id,
            position: self.position,
            head: xxh3_64(&self.head),
            tail: xxh3_64(&self.tail),
            modified_ns: self.modified_ns,
            repeats: self.repeats(),
        }
    }

    fn repeats(&self) -> bool {
        let last = &self.tail[self.tail.len().saturating_sub(REPEAT_BYTES)..];
        memchr::memmem::find(&self.tail, last).is_some_and(|at| at + last.len() < self.tail.len())
    }

    /// Whether this is the position of the mark, with the same bytes before it.
    pub(super) fn is_at(&self, mark: &Mark) -> bool {
        (self.position, xxh3_64(&self.head), xxh3_64(&self.tail)) == (mark.position, mark.head, mark.tail)
    }

    /// Whether the file begins as the marked one did. It uses the reader up.
    pub(super) fn begins_like(mut self, mark: &Mark) -> bool {
        self.read(mark.position.min(HEAD_BYTES) as usize).is_ok_and(|head| xxh3_64(&head) == mark.head)
    }

    /// The next bytes, or none at the end.
    pub(super) fn read(&mut self, limit: usize) -> io::Result<Vec<u8>> {
        let bytes = if let Some(decoder) = &mut self.decoder {
            let mut bytes = Vec::with_capacity(limit);
            if self.damage.is_none() {
                decoder.get_mut().set_limit(2 * limit as u64 + GZIP_SLACK_BYTES);
                self.damage = decoder.take(limit as u64).read_to_end(&mut bytes).err();
                if decoder.get_ref().limit() == 0 {
                    self.damage = Some(io::ErrorKind::InvalidData.into());
                }
            }
            if let Some(damage) = self.damage.take_if(|_| bytes.is_empty()) {
                return Err(damage);
            }
            bytes
        } else {
            let length = self.unread()?.min(limit as u64);
            read_at(&self.file, self.position, length)?
        };
        let missing = (HEAD_BYTES as usize - self.head.len()).min(bytes.len());
        self.head.extend_from_slice(&bytes[..missing]);
        let fresh = &bytes[bytes.len().saturating_sub(TAIL_BYTES as usize)..];
        self.tail.drain(..(self.tail.len() + fresh.len()).saturating_sub(TAIL_BYTES as usize));
        self.tail.extend_from_slice(fresh);
        self.position += bytes.len() as u64;
        Ok(bytes)
    }

    /// Passes over up to `limit` bytes and says how many, which is 0 only at the end.
    pub(super) fn skip(&mut self, limit: u64) -> io::Result<u64> {
        if self.is_gzipped() {
            return Ok(self.read(limit.min(MAX_SKIP_BYTES) as usize)?.len() as u64);
        }
        let length = self.unread()?.min(limit);
        if length > 0 {
            self.jump_to(self.position + length)?;
        }
        Ok(length)
    }

    /// Passes over a hole at the start of a plain file, and says whether there is one.
    ///
    /// `copytruncate` leaves it when the writer does not append, as with `cmd > file`: the next write
    /// lands at the old position, and all before it reads as zeros that nobody wrote.
    pub(super) fn skip_leading_hole(&mut self) -> io::Result<bool> {
        let is_at_start = self.position == 0 && !self.is_gzipped();
        let data = is_at_start.then(|| rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(0)).ok());
        let Some(data) = data.flatten().filter(|data| *data > 0) else { return Ok(false) };
        // The file system keeps whole blocks, so the hole goes on into the first.
        let block = read_at(&self.file, data, self.metadata()?.blksize())?;
        self.jump_to(data + block.iter().take_while(|byte| **byte == 0).count() as u64)?;
        Ok(true)
    }

    /// Whether the bytes before the mark are still the ones that were read there.
    pub(super) fn still_holds(&self, mark: &Mark) -> io::Result<bool> {
        Ok(self.is_gzipped() || xxh3_64(&self.tail_before(mark.position)?) == mark.tail)
    }

    /// The length of the content. For a gzipped file that is its own claim, modulo 4 GiB.
    pub(super) fn size(&self) -> io::Result<u64> {
        let stored = self.metadata()?.len();
        if !self.is_gzipped() {
            return Ok(stored);
        }
        let trailer = read_at(&self.file, stored.saturating_sub(4), 4)?;
        Ok(trailer.try_into().map_or(0, u32::from_le_bytes).into())
    }

    /// Whether a plain file has grown past the position.
    pub(super) fn has_more(&mut self) -> io::Result<bool> {
        Ok(!self.is_gzipped() && self.unread()? > 0)
    }

    /// Goes back to the first byte.
    pub(super) fn restart(mut self) -> io::Result<Self> {
        let gzipped = self.is_gzipped();
        self.file.rewind()?;
        Self::new(self.file, gzipped)
    }

    fn jump_to(&mut self, position: u64) -> io::Result<()> {
        self.head = read_at(&self.file, 0, position.min(HEAD_BYTES))?;
        self.tail = self.tail_before(position)?;
        self.position = position;
        Ok(())
    }

    fn tail_before(&self, position: u64) -> io::Result<Vec<u8>> {
        let length = position.min(TAIL_BYTES);
        read_at(&self.file, position - length, length)
    }

    fn unread(&mut self) -> io::Result<u64> {
        let metadata = self.metadata()?;
        self.modified_ns = modified_ns(&metadata);
        Ok(metadata.len().saturating_sub(self.position))
    }
}

/// Gives fewer bytes if the file ends sooner.
fn read_at(file: &File, position: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    let mut filled = 0;
    while filled < bytes.len() {
        match file.read_at(&mut bytes[filled..], position + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}
