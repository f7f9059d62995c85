//! The `sidelight` command: both daemons, the demo, and the commands that query an aggregator.

mod allocator;
mod args;
mod client;
mod commands;
mod config_file;
mod credentials;
mod daemon;
mod error;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz_checks;
mod parsers;
mod select;
mod terminal;
#[cfg(test)]
mod testing;
mod top;

use std::process::ExitCode;

/// Runs the command that this process's arguments name.
pub fn run() -> ExitCode {
    allocator::configure();
    let cli = args::parse();
    cli.set_color_choice();
    let Err(error) = cli.command.run() else { return ExitCode::SUCCESS };
    if !error.message.is_empty() {
        terminal::error(&error.message);
    }
    ExitCode::from(error.exit as u8)
}
