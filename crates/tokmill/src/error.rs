//! The public error type.

use std::fmt;

/// Why a model did not load, or a reply failed. Its text says what was wrong and what to do.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// Whose fault an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The model could not be found, read or placed on a device.
    Load,
    /// The prompt, its parameters or new weights are at fault. The model still works.
    InvalidRequest,
    /// Too many replies are waiting. Try again when some have finished.
    Overloaded,
    /// The model is asleep, or could not change its state. Wake it, or free the device's memory, and try again.
    Asleep,
    /// The device failed, or the model produced numbers that are not finite.
    Engine,
}

impl Error {
    /// Whose fault it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: format!("{message:#}") }
    }

    pub(crate) fn from_engine(error: tokmill_engine::Error) -> Self {
        let kind = match error {
            tokmill_engine::Error::Invalid { .. } => ErrorKind::InvalidRequest,
            tokmill_engine::Error::Overloaded => ErrorKind::Overloaded,
            tokmill_engine::Error::Asleep | tokmill_engine::Error::Conflict(_) => ErrorKind::Asleep,
            _ => ErrorKind::Engine,
        };
        Self::new(kind, error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
