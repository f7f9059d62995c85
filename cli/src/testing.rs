//! What the unit tests of several commands share.

/// Parses one command's flags, without the variables.
pub(crate) fn parse_alone<A: clap::Args>(flags: &str) -> A {
    let command = A::augment_args(clap::Command::new("test").no_binary_name(true));
    A::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap()).unwrap()
}
