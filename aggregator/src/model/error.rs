//! Why an aggregator could not start, why a call failed, and why the store did.

/// Why an aggregator could not start, or a backup failed. The message names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub(crate) String);

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        Self(error.to_string())
    }
}

impl From<sidelight_common::secret_file::FileError> for Error {
    fn from(error: sidelight_common::secret_file::FileError) -> Self {
        Self(error.to_string())
    }
}

pub(crate) type Result<T, E = StoreError> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("another sidecar has connected for this agent; run one sidecar for each agent")]
    Fenced,
    #[error("the aggregator is shutting down; try again")]
    Closed,
    #[error("the disk of the aggregator's data directory is full; free some space or lower the retention")]
    Full,
    /// PostgreSQL or S3 is out of reach for now. A write that fails so may have been committed all the
    /// same. Whatever is read or written after it sees which.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Failed(String),
}

impl From<prost::DecodeError> for StoreError {
    fn from(error: prost::DecodeError) -> Self {
        Self::Damaged(format!("a stored record is damaged ({error}); restore the database from a backup"))
    }
}

impl From<StoreError> for CallError {
    fn from(error: StoreError) -> Self {
        let message = error.to_string();
        match error {
            StoreError::Fenced => CallError::aborted(message),
            StoreError::Closed | StoreError::Full | StoreError::Unavailable(_) | StoreError::Failed(_) => {
                CallError::unavailable(message)
            }
            StoreError::Damaged(_) => CallError::data_loss(message),
        }
    }
}

/// Checks a number that a request gave.
pub(crate) fn bounded(name: &str, value: f64, least: f64, most: f64) -> Result<f64, CallError> {
    if (least..=most).contains(&value) {
        return Ok(value);
    }
    Err(CallError::invalid_argument(format!("{name} is {value}; it must be from {least} to {most}")))
}

/// What kind of failure a call met. The numbers are gRPC's, in which sidecars also give their refusals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub(crate) enum ErrorKind {
    Cancelled = 1,
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    AlreadyExists = 6,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    Aborted = 10,
    OutOfRange = 11,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

/// Why a user's or a sidecar's call failed. The message names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub(crate) struct CallError {
    kind: ErrorKind,
    message: String,
}

impl CallError {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// From the number of a gRPC status.
    pub(crate) fn from_code(code: i32, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::try_from(code).unwrap_or(ErrorKind::Unknown), message)
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn message(&self) -> &str {
        &self.message
    }
}

macro_rules! constructors {
    ($($name:ident => $kind:ident,)*) => {
        impl CallError {$(
            pub(crate) fn $name(message: impl Into<String>) -> Self {
                Self::new(ErrorKind::$kind, message)
            }
        )*}
    };
}

constructors! {
    aborted => Aborted,
    cancelled => Cancelled,
    data_loss => DataLoss,
    failed_precondition => FailedPrecondition,
    internal => Internal,
    invalid_argument => InvalidArgument,
    not_found => NotFound,
    out_of_range => OutOfRange,
    permission_denied => PermissionDenied,
    resource_exhausted => ResourceExhausted,
    unavailable => Unavailable,
}
