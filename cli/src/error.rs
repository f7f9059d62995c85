//! Why a command failed, and the exit code that tells a script so.

use std::{fmt::Display, io};

pub(crate) type Result<T = ()> = std::result::Result<T, Error>;

/// Scripts depend on these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Success = 0,
    Failure = 1,
    BadRequest = 2,
    Unavailable = 3,
    NotFound = 4,
    Ambiguous = 5,
    Gap = 6,
    Unhealthy = 7,
}

pub(crate) const EXIT_CODES: &str = "\
Exit codes:
  0  success
  1  any other failure; for search, no line matches
  2  a mistake in the flags or the input
  3  the aggregator, or the task's agent, cannot be reached
  4  no such task, run or file
  5  the name fits several tasks
  6  part of the output is missing
  7  doctor found an error";

#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) exit: Exit,
    pub(crate) message: String,
}

impl Error {
    pub(crate) fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }

    /// A failure with no message, as the command has said all that there is to say.
    pub(crate) fn silent(exit: Exit) -> Self {
        Self::new(exit, "")
    }

    pub(crate) fn failure(message: impl Display) -> Self {
        Self::new(Exit::Failure, message)
    }

    pub(crate) fn bad_request(message: impl Display) -> Self {
        Self::new(Exit::BadRequest, message)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            // A reader such as `head` has all that it wants.
            io::ErrorKind::BrokenPipe => Self::silent(Exit::Success),
            _ => Self::failure(error),
        }
    }
}
