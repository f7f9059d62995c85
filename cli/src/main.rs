//! The `sidelight` binary.

/// A large cluster's aggregator would spend a quarter of its time in glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    sidelight::run()
}
