//! Generates the Rust types from the `.proto` files, with no need for `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const FILES: [&str; 5] = [
    "sidelight/v1/task.proto",
    "sidelight/v1/usage.proto",
    "sidelight/v1/output.proto",
    "sidelight/v1/planning.proto",
    "sidelight/ingest/v1/ingest.proto",
];

/// Calls that a released service has gained. They get a default, so that a program which implements the service
/// still compiles. Tonic's own defaults would change the traits' other methods.
const ADDED_CALLS: [&str; 2] = ["get_costs", "search_output"];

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

    let path = out.join("sidelight.v1.rs");
    let code = ADDED_CALLS.into_iter().try_fold(fs::read_to_string(&path)?, with_default_body);
    Ok(fs::write(path, code.ok_or("a call in ADDED_CALLS is in no server's trait")?)?)
}

/// The trait's method is the first of that name that is not `pub`, as the client's are.
fn with_default_body(mut code: String, method: &str) -> Option<String> {
    let start = code.find(&format!("  async fn {method}("))?;
    let end = start + code[start..].find(';')?;
    let body = format!("{{ drop(request); Err(tonic::Status::unimplemented(\"{method}\")) }}");
    code.replace_range(end..=end, &body);
    Some(code)
}
