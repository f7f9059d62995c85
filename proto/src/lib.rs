//! Sidelight's gRPC API: the generated messages, clients and servers, and their JSON form.

pub mod address;
mod codec;
pub mod dial;
mod flush;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
pub mod json;
pub mod servers;
pub mod text;
pub mod time;

// Release 0.1 had these here.
#[doc(hidden)]
pub use sidelight_common::{process, reload, secret_file};

/// The public API, package `sidelight.v1`.
pub mod v1 {
    #![allow(clippy::large_enum_variant)]
    tonic::include_proto!("sidelight.v1");
}

/// The sidecars' own protocol. It is not for users.
#[doc(hidden)]
pub mod ingest {
    pub mod v1 {
        #![allow(clippy::large_enum_variant)]
        tonic::include_proto!("sidelight.ingest.v1");
    }

    pub use crate::flush::MAX_FLUSH_SAMPLES;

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
}

/// The encoded `FileDescriptorSet` of both packages, as served by gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
