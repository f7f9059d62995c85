//! What Sidelight's programs share and is no part of its API.

pub mod process;
pub mod reload;
pub mod secret_file;
