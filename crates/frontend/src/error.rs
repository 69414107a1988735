//! The frontend fails with the engine's [`Error`]. These build its messages.

use std::fmt::Display;

use tokmill_engine::Error;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Errors quote the value at fault, which may be as long as the body.
const QUOTED_CHARS: usize = 400;

/// The request's own fault, in `field`.
pub fn invalid(field: &'static str, message: impl Display) -> Error {
    Error::invalid(field, format!("{message:#}"))
}

pub fn internal(message: impl Display) -> Error {
    Error::Failed(format!("{message:#}"))
}

/// Keeps the two ends of a long text.
pub fn shorten(text: &str) -> String {
    if text.len() <= QUOTED_CHARS {
        return text.into();
    }
    let head = text.floor_char_boundary(QUOTED_CHARS / 2);
    let tail = text.ceil_char_boundary(text.len() - QUOTED_CHARS / 2);
    format!("{}...{}", &text[..head], &text[tail..])
}

/// Returns an error that blames `field`, unless the condition holds.
macro_rules! require {
    ($condition:expr, $field:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::invalid($field, format_args!($($message)+)));
        }
    };
}
pub(crate) use require;
