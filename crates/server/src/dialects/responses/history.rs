//! Stored state. A request that refers to stored items is rewritten with them in its `input`, so that the rest of the
//! dialect, and every limit on a body, sees a whole conversation.

use std::sync::Arc;

use axum::extract::{Path, RawQuery, State};
use axum::http::{Extensions, StatusCode};
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokmill_frontend::{TextOr, shorten, switch};

use crate::http::error::{ApiError, Result, require};
use crate::http::upload::Upload;
use crate::http::{auth, json, respond};
use crate::limits;
use crate::state::{Server, Store, Stored};

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(borrow)]
    input: Option<TextOr<&'a RawValue>>,
    previous_response_id: Option<String>,
    #[serde(default, deserialize_with = "switch")]
    store: Option<bool>,
}

/// The members by which an item is known for a reference.
#[derive(Deserialize)]
struct Head {
    r#type: Option<String>,
    role: Option<String>,
    id: Option<String>,
}

impl Head {
    fn reference(self) -> Option<String> {
        let is_reference = self.r#type.map_or(self.role.is_none(), |kind| kind == "item_reference");
        self.id.filter(|_| is_reference)
    }
}

/// The conversation that a response continues.
#[derive(Default)]
pub struct History {
    items: Vec<Arc<str>>,
    /// The bytes of the items that came from the store.
    pub recalled_bytes: usize,
    pub previous_response_id: Option<String>,
    /// Where the response is to be kept, if it is.
    pub store: Option<Arc<Store>>,
}

impl History {
    pub fn read(body: &[u8], store: Arc<Store>) -> Result<Self> {
        json::members(body)?;
        let request: Request = json::parse(body)?;
        let mut history = Self::default();
        if let Some(id) = &request.previous_response_id {
            let previous = store.get(id).ok_or_else(|| not_found(&store, "previous_response_id", "response", id))?;
            previous.items().for_each(|item| history.recall(item));
        }
        match request.input {
            Some(TextOr::Text(text)) => history.items.push(json!({"role": "user", "content": text}).to_string().into()),
            Some(TextOr::List(items)) => items.iter().try_for_each(|item| history.add(item.get(), &store))?,
            None => {}
        }
        let (bytes, limit) = (history.recalled_bytes, limits::MEDIA_BODY_BYTES);
        require!(bytes <= limit, "input", "the stored items of this request have {bytes} bytes; the limit is {limit}");
        history.previous_response_id = request.previous_response_id;
        history.store = request.store.unwrap_or(true).then_some(store);
        Ok(history)
    }

    fn add(&mut self, item: &str, store: &Store) -> Result<()> {
        match serde_json::from_str(item).ok().and_then(Head::reference) {
            Some(id) => self.recall(&find_item(store, &id).ok_or_else(|| not_found(store, "input", "item", &id))?),
            None => self.items.push(item.into()),
        }
        Ok(())
    }

    fn recall(&mut self, item: &Arc<str>) {
        self.recalled_bytes += item.len();
        self.items.push(item.clone());
    }

    /// The same request, with no reference to the store.
    pub fn inline(&self, upload: Upload) -> Result<Upload> {
        if self.recalled_bytes == 0 && self.previous_response_id.is_none() {
            return Ok(upload);
        }
        let input = RawValue::from_string(format!("[{}]", self.items.join(","))).map_err(ApiError::internal)?;
        let mut members = json::members(upload.body())?;
        members.remove("previous_response_id");
        members.insert("input".into(), &input);
        let mut body = Vec::new();
        respond::write_json(&mut body, &members);
        let mut inlined = Upload::from(body);
        inlined.tenant = upload.tenant;
        Ok(inlined)
    }

    /// Returns whether the response is now stored.
    pub fn save(&mut self, id: String, response: Vec<u8>, output: Vec<(String, Arc<str>)>) -> bool {
        let stored = Stored { response, input: std::mem::take(&mut self.items), output };
        self.store.as_ref().is_some_and(|store| store.insert(id, stored))
    }
}

/// An output item's id is `PREFIX_REQUEST_INDEX`, and its response's is `resp_REQUEST`.
fn find_item(store: &Store, id: &str) -> Option<Arc<str>> {
    let (request, index) = id.split_once('_')?.1.rsplit_once('_')?;
    let stored = store.get(&format!("resp_{request}"))?;
    let (own_id, item) = stored.output.get(index.parse::<usize>().ok()?)?;
    (own_id == id).then(|| item.clone())
}

/// It reads the same whether or not another key has that id.
fn not_found(store: &Store, field: &str, kind: &str, id: &str) -> ApiError {
    let message = format!(
        "{field}: the {kind} {:?} was not found: it has expired, was deleted, or was never stored. The server keeps the \
         latest {} bytes of responses for each API key until it stops; send the whole conversation in `input`",
        shorten(id),
        store.capacity
    );
    ApiError::invalid(field, message)
}

fn no_response(store: &Store, id: &str) -> ApiError {
    ApiError { status: StatusCode::NOT_FOUND, ..not_found(store, "response_id", "response", id) }
}

pub async fn retrieve(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
    extensions: Extensions,
) -> Result<Response> {
    let is_streamed = query.is_some_and(|query| query.split('&').any(|pair| pair.eq_ignore_ascii_case("stream=true")));
    require!(!is_streamed, "stream", "a stored response cannot be streamed again; leave stream out");
    let store = server.responses.of(auth::tenant(&extensions));
    let stored = store.get(&id).ok_or_else(|| no_response(&store, &id))?;
    Ok(respond::json_text(stored.response.clone()))
}

pub async fn delete(
    State(server): State<Arc<Server>>,
    Path(id): Path<String>,
    extensions: Extensions,
) -> Result<Response> {
    let store = server.responses.of(auth::tenant(&extensions));
    if !store.remove(&id) {
        return Err(no_response(&store, &id));
    }
    Ok(respond::json(&json!({"id": id, "object": "response", "deleted": true})))
}
