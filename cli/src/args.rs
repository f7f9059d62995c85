//! The command tree, and the rules that hold for every flag.

use std::{env, time::Duration};

use clap::{
    Arg, ArgAction, CommandFactory, FromArgMatches, Parser, Subcommand, ValueEnum,
    builder::BoolishValueParser,
};
use clap_complete::Shell;
use sidelight_proto::time::{self, ParseError, Timestamp};

use crate::{
    commands::{
        advise, backup, cluster, doctor, files, forecast, history, logs, move_store, runs, token, usage,
    },
    config_file,
    daemon::{aggregator, demo, sidecar},
    error::{EXIT_CODES, Exit, Result},
    terminal, top,
};

const EXAMPLES: &str = "\
Examples:
  sidelight demo                    try it all on this machine, with no Mesos
  sidelight usage                   what each framework uses now
  sidelight runs --executor looper  every attempt, and their total
  sidelight logs -f TASK            a task's output, to its end";

/// What Apache Mesos tasks really use and what they print
#[derive(Parser)]
#[command(name = "sidelight", version, max_term_width = 110)]
#[command(after_help = format!("{EXAMPLES}\n\n{EXIT_CODES}"))]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// When to use colour; auto means on a terminal, unless NO_COLOR is set
    #[arg(long, global = true, value_name = "WHEN", default_value = "auto", display_order = 900)]
    pub(crate) color: Color,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    Usage(usage::Args),
    Top(top::Args),
    Cluster(cluster::Args),
    Runs(runs::Args),
    History(history::Args),
    Logs(logs::Args),
    Files(files::Args),
    Forecast(forecast::Args),
    Advise(advise::Args),
    Doctor(doctor::Args),
    Aggregator(aggregator::Args),
    Sidecar(sidecar::Args),
    Token(token::Args),
    Backup(backup::Args),
    Move(move_store::Args),
    /// Print a shell's completion script
    #[command(after_help = "\
Examples:
  sidelight completions bash > ~/.local/share/bash-completion/completions/sidelight
  sidelight completions fish > ~/.config/fish/completions/sidelight.fish")]
    Completions {
        /// The shell to complete for
        shell: Shell,
    },
}

impl Command {
    pub(crate) fn run(self) -> Result {
        match self {
            Self::Usage(args) => query(usage::run(args)),
            Self::Top(args) => query(top::run(args)),
            Self::Cluster(args) => query(cluster::run(args)),
            Self::Runs(args) => query(runs::run(args)),
            Self::History(args) => query(history::run(args)),
            Self::Logs(args) => query(logs::run(args)),
            Self::Files(args) => query(files::run(args)),
            Self::Forecast(args) => query(forecast::run(args)),
            Self::Advise(args) => query(advise::run(args)),
            Self::Doctor(args) => query(doctor::run(args)),
            Self::Aggregator(args) => aggregator::run(args),
            Self::Sidecar(args) => sidecar::run(args),
            Self::Token(args) => token::run(args),
            Self::Backup(args) => backup::run(&args),
            Self::Move(args) => query(move_store::run(args)),
            Self::Demo(args) => demo::run(args),
            Self::Completions { shell } => {
                // The generator panics on a closed pipe, so it writes to memory.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command(), "sidelight", &mut script);
                terminal::write_raw(&script)
            }
        }
    }
}

/// Runs a client command on the main thread, where it may block on a slow reader of its output,
/// while a worker keeps the connection alive.
fn query(command: impl Future<Output = Result>) -> Result {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that timed out may still hold a thread.
    runtime.shutdown_background();
    outcome
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Color {
    Auto,
    Always,
    Never,
}

impl Color {
    pub(crate) fn write_global(self) {
        match self {
            Self::Auto => anstream::ColorChoice::Auto,
            Self::Always => anstream::ColorChoice::Always,
            Self::Never => anstream::ColorChoice::Never,
        }
        .write_global();
    }
}

pub(crate) fn parse() -> Cli {
    let (command, mut words) = (command(), env::args_os().collect::<Vec<_>>());
    match config_file::flags(&command, &words) {
        Ok(flags) => words.extend(flags.into_iter().map(Into::into)),
        Err(error) => {
            terminal::error(error.to_string());
            std::process::exit(Exit::BadRequest as i32);
        }
    }
    Cli::from_arg_matches(&command.get_matches_from(words)).unwrap_or_else(|error| error.exit())
}

fn command() -> clap::Command {
    with_variables(Cli::command())
}

/// Gives each flag that names no variable of its own the variable `SIDELIGHT_<FLAG>`.
fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_args(with_variable).mut_subcommands(with_variables)
}

fn with_variable(arg: Arg) -> Arg {
    let Some(long) = arg.get_long() else { return arg };
    let name = arg.get_env().map_or_else(
        || format!("SIDELIGHT_{}", long.to_uppercase().replace('-', "_")).into(),
        ToOwned::to_owned,
    );
    // Deployment templates set the variables that they have no value for to nothing.
    if env::var_os(&name).is_some_and(|value| value.is_empty()) {
        return arg.env(None);
    }
    let arg = arg.env(name).hide_env_values(true);
    match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    }
}

/// Parses a flag's time.
pub(crate) fn moment(text: &str) -> std::result::Result<Timestamp, ParseError> {
    time::parse_time(text, time::now_ms()).map(time::from_ms)
}

/// Parses a flag's duration, which must not be zero.
pub(crate) fn period(text: &str) -> std::result::Result<Duration, String> {
    match time::parse_duration(text) {
        Ok(Duration::ZERO) => Err("it must be longer than zero".to_owned()),
        other => other.map_err(|error| error.to_string()),
    }
}

/// Parses a flag's size, such as `512MiB` or `1.5G`. Every unit is a power of 1,024, as in Mesos.
pub(crate) fn size(text: &str) -> std::result::Result<u64, &'static str> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit =
        unit.strip_suffix("ib").filter(|unit| !unit.is_empty()).or(unit.strip_suffix('b')).unwrap_or(unit);
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * 1024_f64.powi(power as i32));
    bytes
        .filter(|bytes| (0.0..i64::MAX as f64).contains(bytes))
        .map(|bytes| bytes as u64)
        .ok_or("write a size like 512MiB or 10GiB")
}

/// A duration as the API takes it.
pub(crate) fn seconds(duration: Option<Duration>) -> Option<f64> {
    duration.map(|duration| duration.as_secs_f64())
}

/// Parses one command's flags, without the variables.
#[cfg(test)]
pub(crate) fn parse_alone<A: clap::Args>(flags: &str) -> A {
    let command = A::augment_args(clap::Command::new("test").no_binary_name(true));
    A::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap()).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_tree_is_consistent() {
        command().debug_assert();
    }

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in [("4096", 4096), ("64MiB", 64 << 20), ("1.5 g", 3 << 29), ("2KB", 2048)] {
            assert_eq!(size(text), Ok(bytes));
        }
        assert!(["", "GiB", "-1M", "1,5G", "3 parsecs", "99999999T"].iter().all(|text| size(text).is_err()));
    }

    #[test]
    fn every_flag_has_a_variable_and_help() {
        let root = command();
        for command in root.get_subcommands().chain([&root]) {
            for arg in command.get_arguments().filter(|arg| !arg.is_positional()) {
                let variable = arg.get_env().and_then(|name| name.to_str()).unwrap_or_default();
                assert!(variable.starts_with("SIDELIGHT_"), "{command} {}", arg.get_id());
                assert!(arg.get_help().is_some(), "{command} {}", arg.get_id());
            }
        }
    }

    #[test]
    fn the_examples_in_help_are_accepted() {
        let root = command();
        for command in root.get_subcommands() {
            let help = command.get_after_help().expect("every command has examples").to_string();
            for example in help.lines().filter_map(|line| line.strip_prefix("  sidelight ")) {
                let example = example.split("  ").next().unwrap().split(['>', '|']).next().unwrap();
                let words = ["sidelight"].into_iter().chain(example.split_whitespace());
                if let Err(error) = root.clone().try_get_matches_from(words) {
                    panic!("{example}: {error}");
                }
            }
        }
    }
}
