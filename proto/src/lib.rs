//! Sidelight's gRPC API: the generated messages, clients and servers, and their JSON form.

pub mod address;
mod codec;
pub mod dial;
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

#[doc(hidden)]
pub mod ingest;

/// The encoded `FileDescriptorSet` of both packages, as served by gRPC reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
