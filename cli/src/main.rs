//! The `sidelight` command: both daemons, the demo, and the commands that query an aggregator.

mod allocator;
mod args;
mod client;
mod commands;
mod config_file;
mod credentials;
mod daemon;
mod error;
#[cfg(test)]
#[path = "../../tests/src/fuzz.rs"]
mod fuzz;
mod select;
mod terminal;
mod top;

use std::process::ExitCode;

fn main() -> ExitCode {
    let cli = args::parse();
    cli.color.write_global();
    let Err(error) = cli.command.run() else { return ExitCode::SUCCESS };
    if !error.message.is_empty() {
        terminal::error(&error.message);
    }
    ExitCode::from(error.exit as u8)
}
