//! The command tree, and the rules that hold for every flag.

use std::env;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ColorChoice, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use crate::commands::{
    advise, backup, cluster, cost, doctor, explain, files, forecast, history, logs, move_store, runs, search,
    token, usage,
};
use crate::daemon::{aggregator, demo, sidecar};
use crate::error::{EXIT_CODES, Exit, Result};
use crate::{config_file, terminal, top};

const EXAMPLES: &str = "\
Examples:
  sidelight demo                    try it all on this machine, with no Mesos
  sidelight usage                   what each framework uses now
  sidelight runs --failed           what failed, and by which cause
  sidelight explain TASK            how a task ended and why, or why it is slow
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
    color: ColorChoice,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    Demo(demo::Args),
    Usage(usage::Args),
    Top(top::Args),
    Cluster(cluster::Args),
    Runs(runs::Args),
    Explain(explain::Args),
    History(history::Args),
    Logs(logs::Args),
    Search(search::Args),
    Files(files::Args),
    Forecast(forecast::Args),
    Advise(advise::Args),
    Cost(cost::Args),
    Doctor(doctor::Args),
    Aggregator(Box<aggregator::Args>),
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
            Self::Usage(args) => run_client(usage::run(args)),
            Self::Top(args) => run_client(top::run(args)),
            Self::Cluster(args) => run_client(cluster::run(args)),
            Self::Runs(args) => run_client(runs::run(args)),
            Self::Explain(args) => run_client(explain::run(args)),
            Self::History(args) => run_client(history::run(args)),
            Self::Logs(args) => run_client(logs::run(args)),
            Self::Search(args) => run_client(search::run(args)),
            Self::Files(args) => run_client(files::run(args)),
            Self::Forecast(args) => run_client(forecast::run(args)),
            Self::Advise(args) => run_client(advise::run(args)),
            Self::Cost(args) => run_client(cost::run(args)),
            Self::Doctor(args) => run_client(doctor::run(args)),
            Self::Aggregator(args) => aggregator::run(*args),
            Self::Sidecar(args) => sidecar::run(args),
            Self::Token(args) => token::run(args),
            Self::Backup(args) => backup::run(&args),
            Self::Move(args) => run_client(move_store::run(args)),
            Self::Demo(args) => demo::run(&args),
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
fn run_client(command: impl Future<Output = Result>) -> Result {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let result = runtime.block_on(command);
    // A name lookup that timed out may still hold a thread.
    runtime.shutdown_background();
    result
}

impl Cli {
    pub(crate) fn set_color_choice(&self) {
        match self.color {
            ColorChoice::Auto => anstream::ColorChoice::Auto,
            ColorChoice::Always => anstream::ColorChoice::Always,
            ColorChoice::Never => anstream::ColorChoice::Never,
        }
        .write_global();
    }
}

pub(crate) fn parse() -> Cli {
    let (command, mut argv) = (command(), env::args_os().collect::<Vec<_>>());
    match config_file::flags(&command, &argv) {
        Ok(flags) => argv.extend(flags.into_iter().map(Into::into)),
        Err(error) => {
            terminal::error(error.to_string());
            std::process::exit(Exit::BadRequest as i32);
        }
    }
    Cli::from_arg_matches(&command.get_matches_from(argv)).unwrap_or_else(|error| error.exit())
}

fn command() -> clap::Command {
    with_env_vars(Cli::command())
}

/// Gives each flag that names no variable of its own the variable `SIDELIGHT_<FLAG>`.
fn with_env_vars(command: clap::Command) -> clap::Command {
    command.mut_args(with_env_var).mut_subcommands(with_env_vars)
}

fn with_env_var(arg: Arg) -> Arg {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_tree_is_consistent() {
        command().debug_assert();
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
                let argv = ["sidelight"].into_iter().chain(example.split_whitespace());
                if let Err(error) = root.clone().try_get_matches_from(argv) {
                    panic!("{example}: {error}");
                }
            }
        }
    }
}
