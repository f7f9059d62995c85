//! The generated messages, client and server.

#![allow(clippy::large_enum_variant)]

tonic::include_proto!("sidelight.ingest.v1");
