//! The state directory: its lock, its identity, and the framing of the files in it.
//!
//! | File | Holds |
//! |---|---|
//! | `lock` | nothing; it is locked while a sidecar uses the directory |
//! | `identity` | one line: the format's version, the random id, and this start's first sequence number |
//! | `runs` | one frame: what the sidecar knew of its agent and runs |
//! | `spool/N` | one frame for each undelivered batch, from sequence number N |
//! | `withheld-requests` | if it exists, one line for each request that the agent is no longer sent |
//!
//! The version in `identity` covers every file here. A migration runs under the lock, and the version is
//! replaced only after it.
//!
//! A frame is a length and a CRC-32, each 4 bytes and little-endian, then a protobuf message.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use prost::Message;
use sidelight_proto::time::now_ms;

/// Turns the directory's files from one format into the next, and syncs them. It is run again after a kill,
/// so it must cope with what an interrupted or a complete run of itself has left. It leaves `identity` alone.
type Migration = fn(&Path) -> io::Result<()>;

/// The first one leads from format 1 to 2, and so on. Adding one raises the format.
const MIGRATIONS: &[Migration] = &[];

pub(crate) const FORMAT: u32 = MIGRATIONS.len() as u32 + 1;

/// The sequence numbers that one start of the sidecar can use.
pub(crate) const SEQUENCES_PER_START: u64 = 1 << 32;

/// A state directory that cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StateError {
    #[error(
        "another sidecar is using the state directory {0}; stop it, or give this one its own --state-dir"
    )]
    InUse(PathBuf),
    #[error(
        "the state directory {0} was written by a newer Sidelight (format {1}); upgrade Sidelight, or give another --state-dir"
    )]
    Newer(PathBuf, u32),
    #[error("cannot use the state directory {0}: {1}; give a --state-dir that this user can write to")]
    Io(PathBuf, io::Error),
}

/// A state directory that this process has to itself until this is dropped.
#[derive(Debug)]
pub(crate) struct StateDir {
    pub(crate) path: PathBuf,
    pub(crate) id: String,
    /// Higher than any number that an earlier start used, even if the spool lost its end.
    pub(crate) first_sequence: u64,
    /// The identity could not be read, and is a new one.
    pub(crate) was_damaged: bool,
    _lock: File,
}

impl StateDir {
    pub(crate) fn open(path: &Path) -> Result<Self, StateError> {
        Self::open_with(path, MIGRATIONS)
    }

    fn open_with(path: &Path, migrations: &[Migration]) -> Result<Self, StateError> {
        let failed = |error| StateError::Io(path.to_owned(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let lock = File::create(path.join("lock")).map_err(failed)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StateError::InUse(path.to_owned()),
            TryLockError::Error(error) => failed(error),
        })?;
        let file = path.join("identity");
        let (line, age) = read_identity(path).map_err(failed)?.unzip();
        let latest = migrations.len() as u32 + 1;
        // A new directory needs no migration, and one whose version is lost is taken for the latest.
        let format = check_format(line.as_deref(), latest, path)?;
        let known = line.as_deref().zip(age).and_then(|(line, age)| continue_identity(line, age));
        let was_damaged = line.is_some() && known.is_none();
        let (id, first_sequence) = known.unwrap_or_else(|| (uuid::Uuid::new_v4().to_string(), 1));
        let write = |format| replace(&file, format!("{format} {id} {first_sequence}\n").as_bytes(), true);
        for (next, migrate) in (2..).zip(migrations).filter(|(next, _)| *next > format) {
            migrate(path).and_then(|()| write(next)).map_err(failed)?;
        }
        // On a full disk the clock alone keeps sequence numbers rising, so a sidecar that has an id runs on.
        if let Err(error) = write(latest)
            && (first_sequence == 1 || error.kind() != io::ErrorKind::StorageFull)
        {
            return Err(failed(error));
        }
        Ok(Self { path: path.to_owned(), id, first_sequence, was_damaged, _lock: lock })
    }
}

/// Fails for a newer Sidelight's directory. It takes no lock and changes nothing.
pub(crate) fn refuse_newer(path: &Path) -> Result<(), StateError> {
    let (line, _) = read_identity(path).unwrap_or_default().unzip();
    check_format(line.as_deref(), FORMAT, path).map(drop)
}

/// The identity file's text and age, if it exists.
fn read_identity(path: &Path) -> io::Result<Option<(String, Duration)>> {
    let file = path.join("identity");
    let bytes = match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read?,
    };
    let age = fs::metadata(&file)?.modified()?.elapsed().unwrap_or_default();
    Ok(Some((String::from_utf8_lossy(&bytes).into_owned(), age)))
}

/// The format that an identity names, or `latest` if it names none.
fn check_format(line: Option<&str>, latest: u32, path: &Path) -> Result<u32, StateError> {
    let format = line.and_then(|line| line.split_whitespace().next()?.parse().ok()).unwrap_or(latest);
    if format > latest { Err(StateError::Newer(path.to_owned(), format)) } else { Ok(format) }
}

/// The id and this start's first sequence number, or `None` if the line is damaged. `age` is the file's.
pub(crate) fn continue_identity(line: &str, age: Duration) -> Option<(String, u64)> {
    let mut words = line.split_whitespace();
    words.next()?.parse::<u32>().ok()?;
    let (id, last) = (words.next(), words.next().and_then(|sequence| sequence.parse::<u64>().ok()));
    // No start makes a batch each microsecond. So the age puts this start ahead of those that could not
    // write the file, and the clock ahead of most that came after a copy of it was made.
    let next =
        |last: u64| (last + SEQUENCES_PER_START + age.as_micros() as u64).max(now_ms().unsigned_abs() * 1000);
    id.map(str::to_owned).zip(last.filter(|last| *last < u64::MAX / 4).map(next))
}

/// Replaces a file in one step. With `durably`, the new one also survives a power cut.
pub(crate) fn replace(path: &Path, bytes: &[u8], durably: bool) -> io::Result<()> {
    let temporary = path.with_extension("new");
    let write = || {
        let mut file = File::create(&temporary)?;
        file.write_all(bytes)?;
        if durably {
            file.sync_all()?;
        }
        fs::rename(&temporary, path)?;
        path.parent().filter(|_| durably).map_or(Ok(()), |parent| File::open(parent)?.sync_all())
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Appends one frame.
pub(crate) fn frame(message: &impl Message, bytes: &mut Vec<u8>) {
    let body = message.encode_to_vec();
    bytes.extend((body.len() as u32).to_le_bytes());
    bytes.extend(crc32fast::hash(&body).to_le_bytes());
    bytes.extend(body);
}

/// The messages in the frames that are whole and undamaged, and the number of damaged stretches between them.
pub(crate) fn unframe<M: Message + Default>(bytes: &[u8]) -> (Vec<M>, u64) {
    unframe_with(bytes, |body| M::decode(body).ok())
}

/// Like [`unframe`]. A frame that `read` makes nothing of counts as damaged.
pub(crate) fn unframe_with<'a, T>(
    mut bytes: &'a [u8],
    read: impl Fn(&'a [u8]) -> Option<T>,
) -> (Vec<T>, u64) {
    let (mut messages, mut damaged, mut is_in_damage) = (Vec::new(), 0, false);
    while !bytes.is_empty() {
        let sound = first_frame(bytes).and_then(|(body, rest)| Some((read(body)?, rest)));
        damaged += u64::from(sound.is_none() && !is_in_damage);
        is_in_damage = sound.is_none();
        // A length can be damaged too, so the next frame is looked for at every byte.
        bytes = sound.map_or(&bytes[1..], |(message, rest)| {
            messages.push(message);
            rest
        });
    }
    (messages, damaged)
}

fn first_frame(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    // A file can hold zeros after a power cut, and they would pass for empty frames.
    let is_sound = !body.is_empty() && crc32fast::hash(body) == u32::from_le_bytes(*checksum);
    is_sound.then_some((body, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_lasts_and_sequence_numbers_never_repeat() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("new/state");
        let first = StateDir::open(&path).unwrap();
        assert!(matches!(StateDir::open(&path), Err(StateError::InUse(_))));
        assert_eq!(first.first_sequence, 1);
        let other = dir.path().join("copy");
        fs::create_dir(&other).unwrap();
        fs::copy(path.join("identity"), other.join("identity")).unwrap();
        let second = StateDir::open(&other).unwrap();
        assert_eq!(second.id, first.id);
        assert!(second.first_sequence > SEQUENCES_PER_START);
    }

    #[test]
    fn damage_drops_frames_and_never_alters_one() {
        let (messages, mut sound) = (["one", "two", "three"].map(str::to_owned), Vec::new());
        messages.iter().for_each(|message| frame(message, &mut sound));
        assert_eq!(unframe::<String>(&sound), (messages.to_vec(), 0));
        for place in 0..sound.len() {
            let mut damaged = sound.clone();
            damaged[place] ^= 0x40;
            let (read, stretches) = unframe::<String>(&damaged);
            assert_eq!((read.len(), stretches), (2, 1), "byte {place}");
        }
        sidelight_test_support::fuzz("sidecar_files", &[sound], |input| {
            crate::fuzz_checks::frames(input);
            assert!(unframe::<String>(input).0.iter().all(|read| messages.contains(read)))
        });
    }

    #[test]
    fn a_damaged_identity_is_refused_or_leaves_room_to_count() {
        sidelight_test_support::fuzz(
            "sidecar_files",
            &["1 an-id 4294967297\n"],
            crate::fuzz_checks::identity,
        );
    }

    #[test]
    fn starts_that_could_not_write_the_identity_do_not_share_their_numbers() {
        let ahead_of_the_clock = format!("1 an-id {}", now_ms() * 2000);
        let first = |seconds| continue_identity(&ahead_of_the_clock, Duration::from_secs(seconds)).unwrap().1;
        assert_eq!(first(21) - first(1), 20_000_000);
    }

    #[test]
    fn a_damaged_identity_is_replaced_and_costs_nothing_else() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("identity"), "1 an-id 42\094967297\n").unwrap();
        let state = StateDir::open(dir.path()).unwrap();
        assert!(state.was_damaged && state.id != "an-id");
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("identity"), "2 anything").unwrap();
        assert!(matches!(StateDir::open(dir.path()), Err(StateError::Newer(_, 2))));
        assert!(refuse_newer(dir.path()).unwrap_err().to_string().contains("upgrade Sidelight"));
        assert_eq!(fs::read_to_string(dir.path().join("identity")).unwrap(), "2 anything");
    }

    /// A made-up format 2 renames `a` and `b`. The step fails between the two while `fault` exists.
    fn rename_both(path: &Path) -> io::Result<()> {
        assert!(matches!(StateDir::open(path), Err(StateError::InUse(_))), "a step runs under the lock");
        for name in ["a", "b"] {
            if path.join(name).exists() {
                fs::rename(path.join(name), path.join(name).with_extension("2"))?;
            }
            if path.join("fault").exists() {
                return Err(io::Error::other("interrupted"));
            }
        }
        Ok(())
    }

    fn must_not_run(_: &Path) -> io::Result<()> {
        Err(io::Error::other("this step must not run"))
    }

    #[test]
    fn a_migration_that_fails_half_way_is_repeated_and_a_finished_one_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path();
        for (name, text) in [("identity", "1 an-id 7\n"), ("a", ""), ("b", ""), ("fault", "")] {
            fs::write(path.join(name), text).unwrap();
        }
        let identity = || fs::read_to_string(path.join("identity")).unwrap();
        let renamed = || ["a.2", "b.2"].map(|name| path.join(name).exists());
        // A child of another test can hold a dropped lock for the moment between its fork and its exec.
        let open = |steps: &[Migration]| loop {
            match StateDir::open_with(path, steps) {
                Err(StateError::InUse(_)) => std::thread::yield_now(),
                other => return other,
            }
        };

        assert!(matches!(open(&[rename_both]), Err(StateError::Io(..))));
        assert_eq!((&identity()[..], renamed()), ("1 an-id 7\n", [true, false]));

        fs::remove_file(path.join("fault")).unwrap();
        assert!(matches!(open(&[rename_both, must_not_run]), Err(StateError::Io(..))));
        assert!(identity().starts_with("2 an-id ") && renamed() == [true, true]);

        let state = open(&[must_not_run, |_| Ok(())]).unwrap();
        assert!(identity().starts_with("3 an-id ") && !state.was_damaged && state.first_sequence > 7);
        drop(state);
        assert!(matches!(open(&[must_not_run]), Err(StateError::Newer(_, 3))));
    }

    #[test]
    fn a_new_directory_has_the_latest_format_without_any_migration() {
        let dir = tempfile::tempdir().unwrap();
        StateDir::open_with(dir.path(), &[must_not_run]).unwrap();
        assert!(fs::read_to_string(dir.path().join("identity")).unwrap().starts_with("2 "));
    }
}
