//! A multipart form with one file, whose other fields are read as if they were a JSON body's.

use std::convert::Infallible;

use futures_util::{FutureExt, stream};
use multer::Multipart;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result, require};
use crate::{json, limits};

/// The fields, and the bytes of `file`. A field whose name ends in `[]` is a list, and an empty one is unset.
pub fn parse<T: DeserializeOwned>(content_type: &str, body: Vec<u8>) -> Result<(T, Vec<u8>)> {
    let boundary = multer::parse_boundary(content_type).map_err(|_| {
        ApiError::bad_request("the body must be multipart/form-data, with the audio in the field `file`")
    })?;
    let form = Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let (fields, file) =
        read(form).now_or_never().unwrap_or_else(|| Err(malformed(multer::Error::IncompleteStream)))?;
    let mut text = Vec::new();
    json::write(&mut text, &fields);
    Ok((json::parse(&text)?, file.ok_or_else(|| ApiError::invalid("file", "the form has no field `file`"))?))
}

fn malformed(error: multer::Error) -> ApiError {
    ApiError::bad_request(format!("the form is not valid: {}", json::shorten(&error.to_string())))
}

async fn read(mut form: Multipart<'_>) -> Result<(Map<String, Value>, Option<Vec<u8>>)> {
    let (mut fields, mut file) = (Map::new(), None);
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        let (name, limit) = (json::shorten(field.name().unwrap_or_default()), limits::FORM_FIELDS);
        require!(field.index() < limit, name, "the form has too many fields; the limit is {limit}");
        let bytes = field.bytes().await.map_err(malformed)?;
        if name == "file" {
            require!(file.replace(bytes.into()).is_none(), name, "the form has two files; send one in each request");
        } else if !bytes.is_empty() {
            let limit = limits::FORM_FIELD_BYTES;
            require!(bytes.len() <= limit, &name, "{name} has {} bytes; the limit is {limit}", bytes.len());
            let text = Value::from(String::from_utf8_lossy(&bytes));
            match name.strip_suffix("[]").map(|list| fields.entry(list).or_insert(Value::Array(Vec::new()))) {
                Some(Value::Array(list)) => list.push(text),
                _ => drop(fields.insert(name, text)),
            }
        }
    }
    Ok((fields, file))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn body(fields: &[(&str, &str)]) -> String {
        let part =
            |(name, text): &(_, _)| format!("--X\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{text}\r\n");
        fields.iter().map(part).collect::<String>() + "--X--\r\n"
    }

    fn parsed(body: &str) -> Result<(Value, Vec<u8>), String> {
        parse("multipart/form-data; boundary=X", body.into()).map_err(|error| error.message)
    }

    #[test]
    fn fields_may_come_on_either_side_of_the_file() {
        let form = body(&[("a[]", "1"), ("file", "RIFF\r\n--"), ("a[]", "2"), ("b", "é"), ("c", "")]);
        assert_eq!(parsed(&form), Ok((json!({"a": ["1", "2"], "b": "é"}), b"RIFF\r\n--".into())));
    }

    #[test]
    fn a_form_that_is_cut_short_or_has_not_one_file_is_refused() {
        let whole = body(&[("b", "1"), ("file", "RIFF")]);
        (0..whole.len() - 4).for_each(|len| assert!(parsed(&whole[..len]).unwrap_err().contains("not valid"), "{len}"));
        assert!(parsed(&body(&[("b", "1")])).unwrap_err().contains("no field `file`"));
        assert!(parsed(&body(&[("file", "1"); 2])).unwrap_err().contains("two files"));
        assert!(parsed(&body(&[("b", "1"); 65])).unwrap_err().contains("the limit is 64"));
    }
}
