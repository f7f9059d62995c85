//! What an agent does on its machine: processes and files.

mod cgroup;
mod container;
pub(crate) mod executor;
pub(crate) mod janitor;
pub(crate) mod layout;
mod logger;
pub(crate) mod processes;
mod records;
