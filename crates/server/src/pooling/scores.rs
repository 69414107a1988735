//! Cohere's and Jina's `/rerank`, and vLLM's `/score`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokmill_frontend::pooling::{PoolingFields, PoolingInput, PoolingQuery};
use tokmill_frontend::{TextOr, number, switch};
use tokmill_program::interpreter::best_first;
use utoipa::ToSchema;

use super::{Answer, Print, id};
use crate::http::error::{ApiError, Result};
use crate::http::{json, respond};

#[derive(Deserialize, ToSchema)]
pub struct RerankRequest {
    query: String,
    /// Strings, or objects with a `text`.
    #[schema(value_type = Value)]
    documents: TextOr<Document>,
    /// Return only the best so many. 0 is all.
    #[serde(default, deserialize_with = "number")]
    top_n: Option<usize>,
    /// With false, results lack their documents.
    #[serde(default, deserialize_with = "switch")]
    return_documents: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a document must be a string, or an object with a `text`")]
enum Document {
    Text(String),
    Object { text: String, image: Option<Value> },
}

/// Each field is a string or a list of them. There is one query, or one for each document.
#[derive(Deserialize, ToSchema)]
pub struct ScoreRequest {
    #[schema(value_type = Value)]
    #[serde(alias = "text_1", alias = "data_1")]
    queries: TextOr<Document>,
    #[schema(value_type = Value)]
    #[serde(alias = "text_2", alias = "data_2", alias = "items")]
    documents: TextOr<Document>,
}

fn texts(field: &'static str, given: TextOr<Document>) -> Result<Vec<String>> {
    let text = |document| match document {
        Document::Text(text) | Document::Object { text, image: None } => Ok(text),
        Document::Object { .. } => {
            Err(ApiError::invalid(field, "image is not supported; a pooling model takes only text"))
        }
    };
    match given {
        TextOr::Text(text) => Ok(vec![text]),
        TextOr::List(all) => all.into_iter().map(text).collect(),
    }
}

pub fn translate_score(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    #[derive(Serialize)]
    struct Item {
        index: usize,
        object: &'static str,
        score: f32,
    }

    let ScoreRequest { queries, documents } = json::parse(body)?;
    let input = PoolingInput::Pairs { queries: texts("queries", queries)?, documents: texts("documents", documents)? };
    let print = |answer: &Answer, out: &mut Vec<u8>| {
        answer.print_list("score", |index, score| Item { index, object: "score", score: score[0] }, out);
    };
    Ok((PoolingQuery { input, task: None, fields }, Box::new(print)))
}

pub fn translate_rerank(body: &[u8], fields: PoolingFields) -> Result<(PoolingQuery, Print)> {
    let RerankRequest { query, documents, top_n, return_documents } = json::parse(body)?;
    let documents = texts("documents", documents)?;
    let shown = (return_documents != Some(false)).then(|| documents.clone());
    let count = top_n.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let print = move |answer: &Answer, out: &mut Vec<u8>| print_ranking(answer, count, shown.as_deref(), out);
    let input = PoolingInput::Pairs { queries: vec![query], documents };
    Ok((PoolingQuery { input, task: None, fields }, Box::new(print)))
}

fn print_ranking(answer: &Answer, count: usize, documents: Option<&[String]>, out: &mut Vec<u8>) {
    #[derive(Serialize)]
    struct Ranking<'a> {
        id: String,
        model: &'a str,
        usage: Value,
        results: Vec<Ranked<'a>>,
    }
    #[derive(Serialize)]
    struct Ranked<'a> {
        index: usize,
        #[serde(skip_serializing_if = "Option::is_none")]
        document: Option<Shown<'a>>,
        relevance_score: f32,
    }
    #[derive(Serialize)]
    struct Shown<'a> {
        text: &'a str,
    }

    let scores = answer.vectors.rows.concat();
    let ranked = |index: usize| Ranked {
        index,
        document: documents.map(|documents| Shown { text: &documents[index] }),
        relevance_score: scores[index],
    };
    let results = best_first(&scores).into_iter().take(count).map(ranked).collect();
    let model = answer.model.config().name();
    respond::write_json(out, &Ranking { id: id("rerank"), model, usage: answer.usage(), results });
}
