//! `--config FILE`: TOML whose keys are a daemon's flags.
//!
//! The file is turned into flags, so it can say all that they can and is checked by the same parsers.

use std::collections::HashSet;
use std::error::Error as _;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use sidelight_common::secret_file::{self, FileError};
use toml::de::{DeTable, DeValue};

const CONFIG: &str = "config";

#[derive(clap::Args)]
pub(crate) struct ConfigArgs {
    /// A TOML file whose keys are these flags, as in log-level = "debug"; flags and variables win over it
    #[arg(long = CONFIG, id = CONFIG, value_name = "FILE", help_heading = None)]
    _config: Option<PathBuf>,
}

/// The flags that stand for the file's settings, less those that `argv` or a variable give.
pub(crate) fn flags(root: &Command, argv: &[OsString]) -> Result<Vec<String>, FileError> {
    // A required flag may be in the file. Other mistakes are reported when all is parsed again.
    let given = root.clone().ignore_errors(true).try_get_matches_from(argv).unwrap_or_default();
    let Some((name, given)) = given.subcommand() else { return Ok(Vec::new()) };
    let (Some(command), Ok(Some(path))) = (root.find_subcommand(name), given.try_get_one::<PathBuf>(CONFIG))
    else {
        return Ok(Vec::new());
    };
    let is_unset = |arg: &Arg| {
        given.value_source(arg.get_id().as_str()).is_none_or(|source| source == ValueSource::DefaultValue)
    };
    read(command, path, is_unset)
}

/// Checks every setting, and gives the flags of those that are `wanted`.
fn read(command: &Command, path: &Path, wanted: impl Fn(&Arg) -> bool) -> Result<Vec<String>, FileError> {
    let text = secret_file::text(path)?;
    // A value is not quoted, since `master` can hold ZooKeeper's password.
    let invalid = |offset: usize, problem: &str| {
        let index = text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let line = text.lines().nth(index).unwrap_or_default().trim_start();
        let key =
            line.split_once(['=', ':']).map(|(key, _)| format!("{}: ", key.trim_end())).unwrap_or_default();
        FileError::new(path, Some(index + 1), format!("{key}{problem}"))
    };
    let table = DeTable::parse(&text).map_err(|error| {
        let problem = format!("{}; write each setting once, like log-level = \"debug\"", error.message());
        invalid(error.span().unwrap_or_default().start, &problem)
    })?;
    let (mut seen, mut flags) = (HashSet::new(), Vec::new());
    for (key, value) in table.get_ref() {
        let invalid = |problem: &str| invalid(key.span().start, problem);
        let long = key.get_ref().replace('_', "-");
        let arg = command.get_arguments().find(|arg| arg.get_long() == Some(long.as_str()) && long != CONFIG);
        let arg = arg.ok_or_else(|| {
            invalid(&format!(
                "no such key; the keys are the flags of `sidelight {command} --help`, with no sections"
            ))
        })?;
        if !seen.insert(arg.get_id()) {
            return Err(invalid("it is set twice; delete one"));
        }
        let setting = as_flags(arg, &long, value.get_ref()).map_err(|problem| invalid(&problem))?;
        flags.extend(setting.into_iter().filter(|_| wanted(arg)));
    }
    Ok(flags)
}

fn as_flags(arg: &Arg, long: &str, value: &DeValue) -> Result<Vec<String>, String> {
    let one = |value: &DeValue| Ok(format!("--{long}={}", validate(arg, value)?));
    match (arg.get_action(), value) {
        (ArgAction::SetTrue, DeValue::Boolean(true)) => Ok(vec![format!("--{long}")]),
        (ArgAction::SetTrue, DeValue::Boolean(false)) => Ok(Vec::new()),
        (ArgAction::SetTrue, _) => Err("write true or false, with no quotes".into()),
        (ArgAction::Append, DeValue::Array(values)) => {
            values.iter().map(|value| one(value.get_ref())).collect()
        }
        _ => Ok(vec![one(value)?]),
    }
}

/// A value as it would be typed, once the flag's own parser has taken it.
fn validate(arg: &Arg, value: &DeValue) -> Result<String, String> {
    let text = match value {
        DeValue::String(text) if text.trim().is_empty() => return Err("it is empty; delete the line".into()),
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => number.to_string(),
        DeValue::Float(number) => number.to_string(),
        _ => return Err("give one value, in quotes unless it is a number".into()),
    };
    let alone = Arg::new("value").long("value").value_parser(arg.get_value_parser().clone());
    let trial = Command::new("trial").arg(alone.value_delimiter(arg.get_value_delimiter()));
    let Err(error) = trial.try_get_matches_from(["trial", &format!("--value={text}")]) else {
        return Ok(text);
    };
    let choices: Vec<_> = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    Err(error.source().map_or_else(|| format!("give one of {}", choices.join(", ")), ToString::to_string))
}
