//! The engine's errors as Python's exceptions.

use pyo3::PyErr;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use serde::de::DeserializeOwned;
use tokmill::python::UnknownKeyword;
use tokmill_engine::Error;

pub const CLOSED: &str = "the model has been closed";

/// A `ValueError` if the arguments are at fault, and otherwise a `RuntimeError`.
pub fn of_engine(error: Error) -> PyErr {
    match error {
        Error::Invalid { message, .. } => PyValueError::new_err(with_keywords(&message)),
        Error::ShuttingDown => PyRuntimeError::new_err(CLOSED),
        other => PyRuntimeError::new_err(with_keywords(&other.to_string())),
    }
}

/// For whatever is wrong with a model's files, or with the arguments that they are read by.
pub fn of_arguments(error: anyhow::Error) -> PyErr {
    let message = with_keywords(&format!("{error:#}"));
    if error.is::<UnknownKeyword>() { PyTypeError::new_err(message) } else { PyValueError::new_err(message) }
}

/// Its error names the argument at fault, which is a member of one of the request's parts.
pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T, Error> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json)).map_err(|error| {
        let path = error.path().to_string();
        let cause = error.inner().to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        let argument = path.trim_start_matches("fields.").trim_start_matches("input.");
        Error::invalid("request", format!("{argument}: {}", tokmill_frontend::shorten(cause)))
    })
}

/// Messages name flags. This spells `--max-model-len` as `max_model_len`.
pub fn with_keywords(message: &str) -> String {
    let mut pieces = message.split("--");
    let mut respelt = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let starts_word = respelt.chars().next_back().is_none_or(|before| " '`(".contains(before));
        let end = piece.find(|c: char| !(c.is_ascii_lowercase() || c == '-')).unwrap_or(piece.len());
        if starts_word && end > 0 {
            respelt.extend([&piece[..end].replace('-', "_"), &piece[end..]]);
        } else {
            respelt.extend(["--", piece]);
        }
    }
    respelt
}
