//! What a bad disk or a power cut does to files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// Changes a byte of one file below a directory, cuts it short or deletes it. Says whether there was any.
pub(crate) fn damage_a_file(directory: &Path, rng: &mut Rng) -> bool {
    let Some((path, length)) = rng.choice(files(directory)) else { return false };
    let (place, harm) = (rng.u64(..length), rng.u8(..4));
    let damage = || {
        let (file, mut byte) = (File::options().read(true).write(true).open(&path)?, [0]);
        file.read_exact_at(&mut byte, place)?;
        match harm {
            0 => fs::remove_file(&path),
            1 => file.set_len(place),
            _ => file.write_all_at(&[byte[0] ^ 0x40], place),
        }
    };
    // Its daemon may have deleted it meanwhile.
    damage().is_ok()
}

/// Takes up to 4 KiB off the last file of a directory, as if that had not been synced.
pub(crate) fn lose_unsynced_end(directory: &Path, rng: &mut Rng) {
    if let Some((path, length)) = files(directory).pop() {
        File::options()
            .write(true)
            .open(path)
            .unwrap()
            .set_len(length.saturating_sub(rng.u64(..4096)))
            .unwrap();
    }
}

/// Those that are not empty, in order, each with its length.
fn files(path: &Path) -> Vec<(PathBuf, u64)> {
    let Ok(entries) = fs::read_dir(path) else {
        let length = path.metadata().map_or(0, |file| file.len());
        return Vec::from_iter((length > 0 && !path.ends_with("filler")).then(|| (path.to_owned(), length)));
    };
    let mut found: Vec<_> = entries.flatten().flat_map(|entry| files(&entry.path())).collect();
    found.sort();
    found
}
