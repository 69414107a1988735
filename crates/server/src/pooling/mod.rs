//! The routes of embedders, rerankers and classifiers. Each translates its body to a query, and prints the vectors.

pub mod classify;
pub mod cohere;
pub mod embeddings;
pub mod scores;

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use serde::Serialize;
use serde_json::{Value, json};
use tokmill_engine::memory::{Reservation, SHARED};
use tokmill_frontend::pooling::{PoolingFields, PoolingFrontend, PoolingQuery, Vectors};
use tokmill_frontend::unix_time;
use tokmill_frontend::workers::{self, Worker};

use crate::http::error::Result;
use crate::http::upload::Upload;
use crate::http::{blocking, json, respond};
use crate::media::RequestLog;
use crate::media::unsupported::{self, Unsupported};
use crate::state::{Purpose, Server};

/// The most that a number takes in JSON, with its comma.
const PRINTED_BYTES: usize = 16;
/// So few numbers are printed sooner than another thread wakes.
const FEW_VALUES: usize = 4096;
/// And so few bytes are parsed and tokenized sooner.
const FEW_BYTES: usize = 512;

const UNSUPPORTED: [Unsupported; 11] = [
    ("embed_dtype", &["float32"], "convert the numbers yourself"),
    ("endianness", &["native", "little"], "convert the numbers yourself"),
    ("chat_template", &[], "start the server with --chat-template"),
    ("tools", &[], "put them in a message, or in chat_template_kwargs"),
    ("padding", &["do_not_pad", "false"], "texts are never padded"),
    ("max_chunks_per_doc", &["1"], "split long documents yourself, or cut them with max_tokens_per_doc"),
    ("mm_processor_kwargs", &[], "a pooling model takes only text"),
    ("images", &[], "a pooling model takes only text"),
    ("inputs", &[], "send `texts`, or `input`"),
    ("rank_fields", &[], "send each document's text"),
    ("relevant_spans", &[], "a reranker scores whole documents"),
];

/// Appends a reply's JSON.
type Print = Box<dyn FnOnce(&Answer, &mut Vec<u8>) + Send>;

type Translate = fn(&[u8], PoolingFields) -> Result<(PoolingQuery, Print)>;

#[derive(Clone, Copy)]
pub struct Route {
    pub path: &'static str,
    purpose: Purpose,
    translate: Translate,
}

pub const ROUTES: [Route; 10] = [
    Route { path: "/v1/embeddings", purpose: Purpose::Embed, translate: embeddings::translate },
    Route { path: "/v1/embed", purpose: Purpose::Embed, translate: cohere::translate_v1 },
    Route { path: "/v2/embed", purpose: Purpose::Embed, translate: cohere::translate_v2 },
    Route { path: "/rerank", purpose: Purpose::Score, translate: scores::translate_rerank },
    Route { path: "/v1/rerank", purpose: Purpose::Score, translate: scores::translate_rerank },
    Route { path: "/v2/rerank", purpose: Purpose::Score, translate: scores::translate_rerank },
    Route { path: "/score", purpose: Purpose::Score, translate: scores::translate_score },
    Route { path: "/v1/score", purpose: Purpose::Score, translate: scores::translate_score },
    Route { path: "/classify", purpose: Purpose::Classify, translate: classify::translate },
    Route { path: "/pooling", purpose: Purpose::Any, translate: embeddings::translate_pooling },
];

pub fn routes() -> Router<Arc<Server>> {
    ROUTES.iter().fold(Router::new(), |router, route| {
        let handler = move |State(server): State<Arc<Server>>, upload: Upload| async move {
            answer(server, route, upload)
                .await
                .map(|(body, memory)| respond::json_text(respond::reserved(body, memory)))
        };
        router.route(route.path, post(handler))
    })
}

/// The reply's JSON, and the memory that has been reserved for it.
pub async fn answer(server: Arc<Server>, route: &'static Route, upload: Upload) -> Result<(Vec<u8>, Reservation)> {
    let sent_bytes = upload.body().len();
    let memory = SHARED.for_request(sent_bytes);
    let own_memory = memory.clone();
    let read = move || {
        server.pooling_model(route.purpose, None)?;
        let body = upload.body();
        unsupported::check_members(&json::members_with(body, &["input"])?, &UNSUPPORTED)?;
        let fields = PoolingFields { tenant: upload.tenant, ..json::parse(body)? };
        let model = server.pooling_model(route.purpose, fields.model.as_deref())?.clone();
        let (query, print) = (route.translate)(body, fields)?;
        let (bytes, own_model) = (query.text_bytes(), model.clone());
        let prepare = move || own_model.prepare(query, &own_memory);
        // A text that is repeated for each input is tokenized where a body of that size would be.
        let next = if bytes <= sent_bytes { Break(prepare()?) } else { Continue((bytes, prepare)) };
        Result::<_>::Ok((next, model, print))
    };
    let read = if sent_bytes <= FEW_BYTES { workers::in_place(read) } else { blocking::parse(sent_bytes, read).await };
    let (next, model, print) = read?;
    let prepared = match next {
        Break(prepared) => prepared,
        Continue((bytes, prepare)) => Worker::acquire(bytes).await.run(prepare).await?,
    };

    let mut log = RequestLog::new("pooling");
    let values = prepared.values;
    memory.grow_to(prepared.bytes() + PRINTED_BYTES * values + 2 * sent_bytes).await;
    let outcome = model.run(prepared).await?;
    let print = move || {
        let mut body = Vec::new();
        print(&Answer { vectors: outcome.vectors(), model }, &mut body);
        Ok(body)
    };
    let body = if values + sent_bytes <= FEW_VALUES { print()? } else { blocking::off_thread(print).await? };
    log.finish();
    Ok((body, memory))
}

/// What a reply is printed from.
pub struct Answer {
    vectors: Vectors,
    model: Arc<PoolingFrontend>,
}

impl Answer {
    fn usage(&self) -> Value {
        let Vectors { tokens, cached_tokens, .. } = self.vectors;
        json!({
            "prompt_tokens": tokens,
            "total_tokens": tokens,
            "completion_tokens": 0,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        })
    }

    /// Appends OpenAI's list, with an `item` for each input's index and values.
    fn print_list<'a, T: Serialize>(&'a self, prefix: &str, item: impl Fn(usize, &'a [f32]) -> T, out: &mut Vec<u8>) {
        #[derive(Serialize)]
        struct List<'a, T> {
            id: String,
            object: &'static str,
            created: u64,
            model: &'a str,
            data: Vec<T>,
            usage: Value,
        }
        let data = self.vectors.rows.iter().enumerate().map(|(index, values)| item(index, values)).collect();
        let model = self.model.config().name();
        let list = List { id: id(prefix), object: "list", created: unix_time(), model, data, usage: self.usage() };
        respond::write_json(out, &list);
    }
}

fn id(prefix: &str) -> String {
    format!("{prefix}-{:032x}", fastrand::u128(..))
}
