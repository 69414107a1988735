//! A multipart form with one file, whose other fields are read as if they were a JSON body's.

use std::convert::Infallible;

use futures_util::{FutureExt, stream};
use multer::Multipart;
use serde_json::{Map, Value};
use tokmill_frontend::shorten;

use crate::http::error::{ApiError, Result, require};
use crate::http::respond;
use crate::limits;

/// The fields as a JSON object, and the bytes of `file`. A field is a list if its name ends in `[]` or it has
/// several values. An empty one is unset.
pub fn parse(content_type: &str, body: Vec<u8>) -> Result<(Vec<u8>, Vec<u8>)> {
    let boundary = multer::parse_boundary(content_type).map_err(|_| {
        ApiError::bad_request("the body must be multipart/form-data, with the audio in the field `file`")
    })?;
    let form = Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let (fields, file) =
        read(form).now_or_never().unwrap_or_else(|| Err(malformed(multer::Error::IncompleteStream)))?;
    let mut text = Vec::new();
    respond::write_json(&mut text, &fields);
    Ok((text, file.ok_or_else(|| ApiError::invalid("file", "the form has no field `file`"))?))
}

fn malformed(error: multer::Error) -> ApiError {
    ApiError::bad_request(format!("the form is not valid: {}", shorten(&error.to_string())))
}

async fn read(mut form: Multipart<'_>) -> Result<(Map<String, Value>, Option<Vec<u8>>)> {
    let (mut fields, mut file) = (Map::new(), None);
    while let Some(field) = form.next_field().await.map_err(malformed)? {
        let name = shorten(field.name().unwrap_or_default());
        let limit = limits::FORM_FIELDS;
        require!(field.index() < limit, name, "the form has too many fields; the limit is {limit}");
        let bytes = field.bytes().await.map_err(malformed)?;
        if name == "file" {
            require!(file.replace(bytes.into()).is_none(), name, "the form has two files; send one in each request");
        } else if !bytes.is_empty() {
            let limit = limits::FORM_FIELD_BYTES;
            require!(bytes.len() <= limit, &name, "{name} has {} bytes; the limit is {limit}", bytes.len());
            let text = str::from_utf8(&bytes).map_err(|_| ApiError::invalid(&name, format!("{name} must be UTF-8")))?;
            let text = Value::from(text);
            let list_name = name.strip_suffix("[]");
            match fields.get_mut(list_name.unwrap_or(&name)) {
                Some(Value::Array(list)) => list.push(text),
                Some(earlier) if *earlier == text => {}
                Some(earlier) => *earlier = Value::Array(vec![earlier.take(), text]),
                None if list_name.is_some() => {
                    drop(fields.insert(list_name.unwrap_or(&name).into(), vec![text].into()))
                }
                None => drop(fields.insert(name, text)),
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
        let (fields, file) = parse("multipart/form-data; boundary=X", body.into()).map_err(|error| error.message)?;
        Ok((serde_json::from_slice(&fields).unwrap(), file))
    }

    #[test]
    fn fields_may_come_on_either_side_of_the_file() {
        let form = body(&[("a[]", "1"), ("file", "RIFF\r\n--"), ("a[]", "2"), ("b", "é"), ("c", "")]);
        assert_eq!(parsed(&form), Ok((json!({"a": ["1", "2"], "b": "é"}), b"RIFF\r\n--".into())));
    }

    #[test]
    fn a_field_that_is_given_twice_loses_neither_value() {
        let form = body(&[("a", "word"), ("a", "segment"), ("b", "1"), ("b", "1"), ("file", "RIFF")]);
        assert_eq!(parsed(&form).unwrap().0, json!({"a": ["word", "segment"], "b": "1"}));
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
