//! What operators can set about output.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use globset::{GlobBuilder, GlobMatcher};

/// The files that are always archived and can always be read.
pub(super) const STANDARD_FILES: [&str; 2] = ["stdout", "stderr"];

/// Which sandbox files the sidecar archives and shows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OutputConfig {
    /// Output of runs that ended longer ago is not archived, only read on demand. Default: 1 hour.
    pub backfill: Duration,
    /// Lets users list sandboxes and read any file in them. Off by default: sandboxes hold secrets.
    pub sandbox_access: bool,
    /// Files that are archived like `stdout` and `stderr`.
    pub archive: Vec<FilePattern>,
    /// How long a finished run's file must stay unchanged before its stream ends. Default: 1 second.
    pub quiet_period: Duration,
    /// Followed files that are kept open, and never over half the process's limit. Default: 2,048.
    pub max_open_files: usize,
}

impl Default for OutputConfig {
    fn default() -> Self {
        Self {
            backfill: Duration::from_secs(3600),
            sandbox_access: false,
            archive: Vec::new(),
            quiet_period: Duration::from_secs(1),
            max_open_files: 2048,
        }
    }
}

impl OutputConfig {
    /// The followed files that stay open in a process with this limit.
    pub(crate) fn open_files_within(&self, descriptor_limit: usize) -> usize {
        self.max_open_files.min(descriptor_limit / 2)
    }

    pub(crate) fn backfill_ms(&self) -> i64 {
        self.backfill.as_millis().try_into().unwrap_or(i64::MAX)
    }

    pub(super) fn archives(&self, path: &str) -> bool {
        STANDARD_FILES.contains(&path) || self.archive.iter().any(|pattern| pattern.file.is_match(path))
    }

    pub(super) fn may_archive_within(&self, directory: &str) -> bool {
        self.archive.iter().flat_map(|pattern| &pattern.directories).any(|glob| glob.is_match(directory))
    }
}

/// A glob for paths within a sandbox, such as `logs/*.log`. Only `**` spans directories.
#[derive(Clone)]
pub struct FilePattern {
    file: GlobMatcher,
    /// These match the directories on the way to a file, so that no others need be searched.
    directories: Vec<GlobMatcher>,
}

/// Text that is not a [`FilePattern`].
#[derive(Debug, thiserror::Error)]
#[error("{text:?} is not a pattern for files within a sandbox: {problem}; write it like logs/*.log")]
pub struct FilePatternError {
    text: String,
    problem: String,
}

impl FromStr for FilePattern {
    type Err = FilePatternError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let refuse = |problem| FilePatternError { text: text.to_owned(), problem };
        let compile = |glob: &str| match GlobBuilder::new(glob).literal_separator(true).build() {
            Ok(glob) => Ok(glob.compile_matcher()),
            Err(error) => Err(refuse(error.kind().to_string())),
        };
        let glob = text.trim().trim_start_matches("./");
        if glob.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(refuse("it must be a relative path to files, without `..`".into()));
        }
        let parents = glob.match_indices('/').map(|(end, _)| &glob[..end]);
        let directories = parents.chain(glob.ends_with("**").then_some(glob));
        Ok(Self { file: compile(glob)?, directories: directories.map(compile).collect::<Result<_, _>>()? })
    }
}

impl fmt::Debug for FilePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.glob().glob().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_files_and_the_directories_on_their_way() {
        let archive = ["./*.log", "app/*/gc.txt", "trace/**"].map(|text| text.parse().unwrap()).into();
        let config = OutputConfig { archive, ..OutputConfig::default() };
        assert!(["stderr", "a.log", "app/1/gc.txt", "trace/a/b"].iter().all(|path| config.archives(path)));
        assert!(!["secret", "app/a.log", "app/1/2/gc.txt"].iter().any(|path| config.archives(path)));
        assert!(["app", "app/1", "trace", "trace/a/b"].iter().all(|path| config.may_archive_within(path)));
        assert!(!["data", "app/1/2"].iter().any(|path| config.may_archive_within(path)));
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused() {
        for text in ["", "/var/log/*", "../*", "logs/", "[a"] {
            assert!(text.parse::<FilePattern>().unwrap_err().to_string().contains("logs/*.log"), "{text}");
        }
    }
}
