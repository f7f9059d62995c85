//! Paths within a sandbox.

use super::error::CallError;

pub(crate) const STANDARD_FILES: [&str; 2] = ["stdout", "stderr"];
/// Linux's `PATH_MAX`.
const MAX_PATH_BYTES: usize = 4096;

/// Refuses a path that cannot be within a sandbox. The sidecar guards against the rest.
pub(crate) fn check_path(path: &str) -> Result<(), CallError> {
    if path.len() > MAX_PATH_BYTES {
        return Err(CallError::invalid_argument(format!(
            "a path may be {MAX_PATH_BYTES} bytes long; shorten it"
        )));
    }
    if path.is_empty()
        || path.starts_with('/')
        || path.contains('\0')
        || path.split('/').any(|name| name == "..")
    {
        return Err(CallError::invalid_argument(format!(
            "{path:?} is not a path within a sandbox; give it from the sandbox's top and without `..`, as in logs/app.log"
        )));
    }
    Ok(())
}
