//! Classifies the agent's errors.

use sidelight_mesos::http::{Error, Problem};

/// Whether other routes would fare no better, or would only add to a stuck agent's queue.
pub(super) fn aborts_poll(error: &Error) -> bool {
    matches!(
        error.problem(),
        Problem::Unreachable(_)
            | Problem::Tls(..)
            | Problem::TimedOut(_)
            | Problem::WrongDaemon
            | Problem::Redirected(_)
    )
}

pub(crate) fn is_refusal(error: &Error) -> bool {
    matches!(error.problem(), Problem::Unauthenticated | Problem::Forbidden)
}
/// Whether the route is worth leaving alone for a while.
pub(super) fn means_route_is_missing(error: &Error) -> bool {
    !aborts_poll(error) && !matches!(error.problem(), Problem::Unavailable | Problem::Withheld)
}
