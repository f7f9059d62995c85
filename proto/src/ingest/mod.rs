//! The sidecars' own protocol. It is not for users.

mod flush;
pub mod v1;

pub use self::flush::MAX_FLUSH_SAMPLES;

/// The largest message on an ingest stream.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

impl v1::Label {
    pub fn new(key: impl Into<String>, value: impl Into<String>) -> Self {
        Self { key: key.into(), value: value.into() }
    }
}

impl v1::TaskRecord {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.key == key).map(|label| label.value.as_str())
    }
}

/// The number that stands for a container id in samples.
pub fn run_key(container_id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(container_id.as_bytes())
}
