//! One view of the committed data, for the reads that must agree.

use super::sql::Connection;

/// One state of the database, for work that reads many things which must agree.
#[derive(Clone, Copy)]
pub(crate) struct Snapshot<'a>(pub(super) &'a Connection);
