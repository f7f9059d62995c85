//! What logrotate makes of a file: `NAME`, then `NAME.1`, `NAME.2` and so on, each perhaps gzipped.
//!
//! Names are tried one by one, because a sandbox can hold any number of other files.

use std::io::Read;

use super::checkpoint::{FileId, Mark, modified_ns};
use super::reader::FileReader;
use crate::sandbox::{Directory, Entry, OpenError, OpenResult};

/// The highest number that is looked for. What lies beyond is a gap.
const MAX_NUMBER: i32 = 4096;

/// The search stops at so many absent numbers in a row. One is absent while the files move up.
const ABSENT_NUMBERS: i32 = 2;

/// The part of a logrotate configuration that is read.
const MAX_CONFIG_BYTES: u64 = 8 << 10;

/// Directives under which rotated files get other names, or are deleted before their time.
const FOREIGN_DIRECTIVES: [&str; 8] =
    ["addextension", "compresscmd", "compressext", "dateext", "extension", "maxage", "olddir", "start"];

/// Mesos creates `stdout` and `stderr` within this time, and starts the task later than that.
const LAUNCH_NS: i64 = 10_000_000;

const SECOND_NS: i64 = 1_000_000_000;

/// One file of the series.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Generation {
    name: String,
    /// This is `None` for the file that is being written.
    number: Option<i32>,
    pub(super) gzipped: bool,
    pub(super) id: FileId,
    pub(super) stored_bytes: u64,
    pub(super) modified_ns: i64,
}

impl Generation {
    fn find(directory: &Directory, name: String, number: Option<i32>) -> OpenResult<Option<Self>> {
        let metadata = match directory.file(&name) {
            Ok(Entry { metadata, .. }) => metadata,
            Err(OpenError::Missing) => return Ok(None),
            Err(OpenError::Unsafe(_)) if number.is_some() => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(Some(Self {
            gzipped: number.is_some() && name.ends_with(".gz"),
            name,
            number,
            id: FileId::of(&metadata),
            stored_bytes: metadata.len(),
            modified_ns: modified_ns(&metadata),
        }))
    }

    /// The plain file goes first: while both exist, the gzipped one is incomplete.
    fn numbered(directory: &Directory, name: &str, number: i32) -> OpenResult<Option<Self>> {
        match Self::find(directory, format!("{name}.{number}"), Some(number))? {
            None => Self::find(directory, format!("{name}.{number}.gz"), Some(number)),
            plain => Ok(plain),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.number.is_none()
    }

    /// Fails with `Missing` if the file has moved since it was found.
    pub(super) fn open(&self, directory: &Directory) -> OpenResult<FileReader> {
        let entry = directory.file(&self.name)?;
        if FileId::of(&entry.metadata) != self.id {
            return Err(OpenError::Missing);
        }
        Ok(FileReader::new(entry.open()?, self.gzipped)?)
    }

    /// Whether this is the file that was marked at its end. Compression keeps the time of change,
    /// though old versions of logrotate cut it to seconds.
    pub(super) fn is(&self, directory: &Directory, end: &Mark) -> OpenResult<bool> {
        let same_time =
            [end.modified_ns, end.modified_ns / SECOND_NS * SECOND_NS].contains(&self.modified_ns);
        let likely = self.id == end.id || (self.gzipped && same_time);
        Ok(likely && self.open(directory)?.begins_like(end))
    }

    /// A mark by which [`Self::is`] knows this file.
    pub(super) fn end(&self, directory: &Directory) -> OpenResult<Mark> {
        let mut reader = self.open(directory)?;
        reader.skip(u64::MAX)?;
        Ok(reader.mark())
    }

    /// Whether no number is absent between this file and the newer one.
    pub(super) fn adjoins(&self, newer: &Self) -> bool {
        self.number.unwrap_or(0) - newer.number.unwrap_or(0) <= 1
    }
}

/// The rotated file with the lowest number. It changes with every rotation.
pub(super) fn newest_rotated(directory: &Directory, name: &str) -> OpenResult<Option<FileId>> {
    let mut found = (0..=ABSENT_NUMBERS).map(|number| Generation::numbered(directory, name, number));
    Ok(found.find_map(Result::transpose).transpose()?.map(|newest| newest.id))
}

/// The series at one moment.
#[derive(Debug, Default)]
pub(super) struct FileSeries {
    /// The file that the checkpoint calls finished, if it is still there.
    pub(super) finished: Option<Generation>,
    /// These are all the newer files, oldest first.
    pub(super) unread: Vec<Generation>,
    pub(super) newest_rotated: Option<FileId>,
    /// A `copytruncate` may be half done.
    pub(super) is_ambiguous: bool,
    /// Why the live file must not be read.
    pub(super) refusal: Option<&'static str>,
}

impl FileSeries {
    /// Fails with `Missing` if a rotation came in between.
    pub(super) fn scan(directory: &Directory, name: &str, finished: Option<&Mark>) -> OpenResult<Self> {
        let mut series = Self::default();
        let newest = newest_rotated(directory, name)?;
        let live = series.find_live(directory, name)?;
        series.unread.extend(live.clone());
        series.find_rotated(directory, name, finished)?;
        series.unread.reverse();
        series.newest_rotated = newest;
        series.is_ambiguous = series.drop_unfinished_copy(directory, name)?;
        let id = |live: Option<Generation>| live.map(|live| live.id);
        if id(series.find_live(directory, name)?) != id(live) || newest_rotated(directory, name)? != newest {
            return Err(OpenError::Missing);
        }
        Ok(series)
    }

    fn find_live(&mut self, directory: &Directory, name: &str) -> OpenResult<Option<Generation>> {
        match Generation::find(directory, name.to_owned(), None) {
            Err(OpenError::Unsafe(why)) => {
                self.refusal = Some(why);
                Ok(None)
            }
            other => other,
        }
    }

    /// Goes the way that files move, so it can meet one twice but cannot miss one.
    fn find_rotated(&mut self, directory: &Directory, name: &str, end: Option<&Mark>) -> OpenResult<()> {
        let mut last_found = 0;
        for number in 0..=MAX_NUMBER {
            if number > last_found + ABSENT_NUMBERS {
                break;
            }
            let Some(found) = Generation::numbered(directory, name, number)? else { continue };
            last_found = number;
            if self.unread.last().is_some_and(|newer| newer.id == found.id) {
                continue;
            }
            if let Some(end) = end
                && found.is(directory, end)?
            {
                self.finished = Some(found);
                return Ok(());
            }
            self.unread.push(found);
        }
        // Someone may have removed the finished file and left older ones.
        let older = |file: &mut Generation| {
            !file.is_live() && end.is_some_and(|end| file.modified_ns < end.modified_ns)
        };
        while self.unread.pop_if(older).is_some() {}
        Ok(())
    }

    /// Leaves out a copy that `copytruncate` has made of a live file that it has yet to empty. Says
    /// whether that was in doubt and the copy was kept: the file may have been emptied and then
    /// filled with the same bytes.
    fn drop_unfinished_copy(&mut self, directory: &Directory, name: &str) -> OpenResult<bool> {
        let [.., copy, live] = &self.unread[..] else { return Ok(false) };
        let born_first = live.id.born_ns < copy.id.born_ns || live.id.born_ns == 0;
        if !live.is_live() || copy.gzipped || !born_first || live.stored_bytes < copy.stored_bytes {
            return Ok(false);
        }
        let end = copy.end(directory)?;
        let mut reader = live.open(directory)?;
        reader.skip(end.position)?;
        if !reader.is_at(&end) {
            return Ok(false);
        }
        let changed_since = live.modified_ns > end.modified_ns;
        if changed_since && has_been_rotated(directory, name) {
            // Mesos's logger writes nothing between the copy and the truncation.
            return Ok(false);
        }
        if changed_since && (end.repeats || live.stored_bytes == end.position) {
            return Ok(true);
        }
        self.unread.remove(self.unread.len() - 2);
        // This makes the next read scan the files again.
        self.newest_rotated = None;
        Ok(false)
    }

    /// Whether the oldest file here is the first that the run wrote.
    pub(super) fn reaches_the_beginning(&self, directory: &Directory, name: &str) -> bool {
        let rotated = self.unread.iter().filter(|file| !file.is_live()).count();
        let Some(oldest) = self.unread.first().filter(|_| rotated > 0) else {
            return !has_been_rotated(directory, name);
        };
        let all_found = oldest.number.is_some_and(|number| number < MAX_NUMBER);
        let kept = RotationPolicy::read(directory, name).kept;
        (all_found && kept.is_some_and(|kept| rotated < kept)) || born_at_launch(directory, name, oldest)
    }
}

/// Mesos's logger runs logrotate only to rotate, and that leaves a state file.
pub(super) fn has_been_rotated(directory: &Directory, name: &str) -> bool {
    directory.entry(format!("{name}.logrotate.state").as_ref()).is_ok()
}

/// Whether a rotated `stdout` was created together with a `stderr` that is still the first, or the
/// other way round. Some builds of Mesos leave no configuration in the sandbox to go by.
fn born_at_launch(directory: &Directory, name: &str, oldest: &Generation) -> bool {
    let twin = match name {
        "stdout" => "stderr",
        "stderr" => "stdout",
        _ => return false,
    };
    let Ok(entry) = directory.file(twin) else { return false };
    let launch_ns = FileId::of(&entry.metadata).born_ns;
    launch_ns != 0
        && !has_been_rotated(directory, twin)
        && oldest.id.born_ns.abs_diff(launch_ns) <= LAUNCH_NS as u64
        && oldest.modified_ns > launch_ns + 2 * LAUNCH_NS
}

/// What the configuration that Mesos's logger leaves beside a file says.
#[derive(Debug, Default, PartialEq)]
pub(super) struct RotationPolicy {
    /// How many rotated files are kept, if they all go by the names that we know.
    kept: Option<usize>,
    /// A file larger than this may be rotated at the next write.
    pub(super) size: Option<u64>,
    pub(super) copytruncate: bool,
}

impl RotationPolicy {
    pub(super) fn read(directory: &Directory, name: &str) -> Self {
        let mut text = Vec::new();
        let file = directory.file(&format!("{name}.logrotate.conf")).and_then(|entry| entry.open());
        match file.map(|file| file.take(MAX_CONFIG_BYTES).read_to_end(&mut text)) {
            Ok(Ok(_)) => Self::parse(&String::from_utf8_lossy(&text)),
            _ => Self::default(),
        }
    }

    pub(super) fn parse(text: &str) -> Self {
        let (mut policy, mut foreign) = (Self::default(), false);
        for line in text.lines() {
            let mut words = line.split([' ', '\t', '=']).filter(|word| !word.is_empty());
            match (words.next(), words.next()) {
                (Some("rotate"), Some("-1")) => policy.kept = Some(usize::MAX),
                (Some("rotate"), Some(count)) => policy.kept = count.parse().ok(),
                (Some("size"), Some(bytes)) => policy.size = bytes.parse().ok(),
                (Some("copytruncate"), _) => policy.copytruncate = true,
                (Some(directive), _) => foreign |= FOREIGN_DIRECTIVES.contains(&directive),
                (None, _) => {}
            }
        }
        Self { kept: policy.kept.filter(|_| !foreign), ..policy }
    }
}

/// Returns `NAME` for `NAME.3` or `NAME.3.gz`.
pub(super) fn rotated_from(path: &str) -> Option<&str> {
    let (name, number) = path.strip_suffix(".gz").unwrap_or(path).rsplit_once('.')?;
    number.parse().is_ok_and(|number| (0..=MAX_NUMBER).contains(&number)).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_of_kept_files_is_trusted_only_for_names_that_we_know() {
        let parse =
            |options| RotationPolicy::parse(&format!("\"/a b/stdout\" {{\n{options}\nsize 12288\n}}"));
        assert_eq!(
            parse("rotate 3"),
            RotationPolicy { kept: Some(3), size: Some(12288), copytruncate: false }
        );
        assert_eq!(parse("rotate 3\n  compress\n\trotate=9").kept, Some(9));
        assert_eq!(parse("rotate -1").kept, Some(usize::MAX));
        for options in ["", "rotate many", "rotate 3\nmaxage 1", "compressext .xz\nrotate 3"] {
            assert_eq!(parse(options).kept, None, "{options}");
        }
    }
}
