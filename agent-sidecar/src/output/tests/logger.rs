//! Writes and rotates a file with the steps that Mesos's logger and logrotate take.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use flate2::{Compression, write::GzEncoder};

pub(super) fn append(path: &Path, bytes: impl AsRef<[u8]>) {
    File::options().create(true).append(true).open(path).unwrap().write_all(bytes.as_ref()).unwrap();
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Options {
    pub(super) rotate: usize,
    pub(super) copytruncate: bool,
    pub(super) compress: bool,
}

/// Every way to rotate that keeps so many files.
pub(super) fn every_kind(rotate: usize) -> [Options; 4] {
    [(false, false), (false, true), (true, false), (true, true)].map(|(copytruncate, compress)| Options {
        rotate,
        copytruncate,
        compress,
    })
}

pub(super) struct Logger {
    pub(super) path: PathBuf,
    options: Options,
}

impl Logger {
    pub(super) fn new(path: PathBuf, options: Options) -> Self {
        let logger = Self { path, options };
        let (path, rotate) = (logger.path.display(), options.rotate);
        let method = if options.copytruncate { "copytruncate" } else { "" };
        let config = format!("\"{path}\" {{\nrotate {rotate}\n{method}\nsize 10481664\n}}");
        fs::write(logger.with("logrotate.conf"), config).unwrap();
        logger.write("");
        logger
    }

    pub(super) fn with(&self, suffix: impl ToString) -> PathBuf {
        self.path.with_added_extension(suffix.to_string())
    }

    pub(super) fn write(&self, bytes: impl AsRef<[u8]>) {
        append(&self.path, bytes);
    }

    pub(super) fn rotate(&self) {
        self.rotate_in_steps(&mut || ());
    }

    /// Calls `between` wherever another process could get a look.
    pub(super) fn rotate_in_steps(&self, between: &mut dyn FnMut()) {
        let Options { rotate, copytruncate, compress } = self.options;
        let numbered = |number: usize| self.with(format!("{number}{}", if compress { ".gz" } else { "" }));
        self.wait_for_new_mtime();
        for number in (1..=rotate).rev() {
            if fs::rename(numbered(number), numbered(number + 1)).is_ok() {
                between();
            }
        }
        let first = self.with(1);
        if copytruncate {
            write_in_halves(&first, &fs::read(&self.path).unwrap(), between);
            self.wait_for_new_mtime();
            File::create(&self.path).unwrap();
        } else {
            fs::rename(&self.path, &first).unwrap();
        }
        between();
        if compress {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
            encoder.write_all(&fs::read(&first).unwrap()).unwrap();
            write_in_halves(&numbered(1), &encoder.finish().unwrap(), between);
            let modified = first.metadata().unwrap().modified().unwrap();
            File::open(numbered(1)).unwrap().set_modified(modified).unwrap();
            fs::remove_file(first).unwrap();
            between();
        }
        let _ = fs::remove_file(numbered(rotate + 1));
        between();
        fs::write(self.with("logrotate.state"), "logrotate state -- version 2\n").unwrap();
        self.wait_for_new_mtime();
        self.write("");
    }

    /// File times are coarse, and the real logger starts a process for each rotation.
    pub(super) fn wait_for_new_mtime(&self) {
        let clock = self.path.with_file_name("clock");
        let stamp = || {
            append(&clock, ".");
            clock.metadata().unwrap().modified().unwrap()
        };
        let before = stamp();
        while stamp() == before {
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
    }
}

fn write_in_halves(path: &Path, bytes: &[u8], between: &mut dyn FnMut()) {
    for part in [&[][..], &bytes[..bytes.len() / 2], &bytes[bytes.len() / 2..]] {
        append(path, part);
        between();
    }
}
