//! Generates the Rust types from the `.proto` files, with no need for `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const FILES: [&str; 5] = [
    "sidelight/v1/task.proto",
    "sidelight/v1/usage.proto",
    "sidelight/v1/output.proto",
    "sidelight/v1/planning.proto",
    "sidelight/ingest/v1/ingest.proto",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sidelight");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(FILES)?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;
    Ok(())
}
