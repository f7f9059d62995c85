//! What a bad disk or a power cut does to files.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use fastrand::Rng;

/// A file as it was before it was damaged.
pub(crate) struct Original(PathBuf, Vec<u8>);

impl Original {
    pub(crate) fn restore(self) {
        fs::write(self.0, self.1).unwrap();
    }
}

/// Changes a byte of one file below a directory, cuts it short or deletes it, if there is any.
pub(crate) fn damage_a_file(directory: &Path, rng: &mut Rng) -> Option<Original> {
    let (path, length) = rng.choice(files(directory))?;
    let (place, harm) = (rng.u64(..length), rng.u8(..4));
    // Its daemon may have deleted it meanwhile.
    let (file, bytes) = (File::options().write(true).open(&path).ok()?, fs::read(&path).ok()?);
    let byte = bytes.get(place as usize)?;
    let damaged = match harm {
        0 => fs::remove_file(&path),
        1 => file.set_len(place),
        _ => file.write_all_at(&[byte ^ 0x40], place),
    };
    damaged.ok().map(|()| Original(path, bytes))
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
