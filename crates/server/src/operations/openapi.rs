//! The OpenAPI document. Request schemas are derived from the types that read the requests.

use serde_json::{Map, Value, json};
use tokmill_frontend::Fields;
use tokmill_frontend::pooling::PoolingFields;
use utoipa::ToSchema;

use crate::dialects::anthropic::MessagesRequest;
use crate::dialects::openai::chat::ChatRequest;
use crate::dialects::openai::completions::CompletionRequest;
use crate::dialects::responses::ResponsesRequest;
use crate::dialects::tokenize::{DetokenizeRequest, TokenizeRequest};
use crate::media::images::ImagesRequest;
use crate::media::speech::SpeechRequest;
use crate::media::transcriptions::TranscriptionRequest;
use crate::pooling::cohere::EmbedRequest;
use crate::pooling::embeddings::PoolingRequest;
use crate::pooling::scores::{RerankRequest, ScoreRequest};
use crate::state::{Server, Task};

pub fn document(server: &Server) -> Value {
    let mut schemas = Map::new();
    let fields = register::<Fields>(&mut schemas);
    let with_content = |summary, kind: &str, schema: Value| {
        let mut operation = operation(summary);
        operation["requestBody"] = json!({"required": true, "content": {kind: {"schema": schema}}});
        json!({"post": operation})
    };
    let with_schema = |summary, schema| with_content(summary, "application/json", schema);
    let with_body = |summary, own: Value| with_schema(summary, json!({"allOf": [own, fields]}));
    let get = |summary| json!({"get": operation(summary)});
    let post = |summary| json!({"post": operation(summary)});
    let messages = register::<MessagesRequest>(&mut schemas);
    let with_max_tokens = json!({"allOf": [messages, {"required": ["max_tokens"]}]});
    let text = json!({
        "/v1/chat/completions": with_body("OpenAI's chat completions", register::<ChatRequest>(&mut schemas)),
        "/v1/completions": with_body("OpenAI's completions", register::<CompletionRequest>(&mut schemas)),
        "/v1/responses": with_body("OpenAI's responses", register::<ResponsesRequest>(&mut schemas)),
        "/v1/responses/{id}": {
            "parameters": [{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}],
            "get": operation("A stored response"),
            "delete": operation("Forget a stored response"),
        },
        "/invocations": with_schema("A chat completion or a completion, for SageMaker", json!({"type": "object"})),
        "/v1/messages": with_body("Anthropic's messages", with_max_tokens),
        "/v1/messages/count_tokens": with_body("The length of a messages request's prompt", messages),
        "/v1/completions/render": with_body("The ids of each prompt", register::<CompletionRequest>(&mut schemas)),
        "/v1/chat/completions/render": with_body("The ids of the prompt", register::<ChatRequest>(&mut schemas)),
    });
    let tokenize = json!({
        "/tokenize": with_body("The ids of a prompt or of messages", register::<TokenizeRequest>(&mut schemas)),
        "/detokenize": with_body("The text of token ids", register::<DetokenizeRequest>(&mut schemas)),
    });
    let form = register::<TranscriptionRequest>(&mut schemas);
    let transcribe = json!({
        "/v1/audio/transcriptions": with_content("The text of speech", "multipart/form-data", form.clone()),
        "/v1/audio/translations": with_content("The same in English", "multipart/form-data", form),
    });
    let speak = json!({"/v1/audio/speech": with_schema("Speech from text", register::<SpeechRequest>(&mut schemas))});
    let generate =
        json!({"/v1/images/generations": with_schema("Pictures from text", register::<ImagesRequest>(&mut schemas))});
    let shared = register::<PoolingFields>(&mut schemas);
    let pooled = |summary, own: &Value| with_schema(summary, json!({"allOf": [own, shared]}));
    let [texts, cohere, rerank, score] = [
        register::<PoolingRequest>(&mut schemas),
        register::<EmbedRequest>(&mut schemas),
        register::<RerankRequest>(&mut schemas),
        register::<ScoreRequest>(&mut schemas),
    ];
    let pool = json!({
        "/v1/embeddings": pooled("OpenAI's embeddings", &texts),
        "/v1/embed": pooled("Cohere's embeddings", &cohere),
        "/v2/embed": pooled("Cohere's embeddings", &cohere),
        "/rerank": pooled("Documents, best first", &rerank),
        "/v1/rerank": pooled("Documents, best first", &rerank),
        "/v2/rerank": pooled("Documents, best first", &rerank),
        "/score": pooled("A score for each pair of texts", &score),
        "/v1/score": pooled("A score for each pair of texts", &score),
        "/classify": pooled("Each text's classes", &texts),
        "/pooling": pooled("The model's vectors, for each text or each token", &texts),
    });
    let mut paths = json!({
        "/v1/models": get("The served names, with max_model_len"),
        "/v1/models/{name}": get("One served name"),
        "/health": get("200 while every stage makes progress"),
        "/ping": get("The same, for SageMaker"),
        "/info": get("The models, and the text model's device, state and limits"),
        "/load": get("The number of open requests"),
        "/metrics": get("Prometheus metrics"),
        "/version": get("The release"),
        "/openapi.json": get("This document"),
        "/start_profile": post("Start a trace; needs --profile-dir"),
        "/stop_profile": post("Write the trace, and return its path"),
    });
    for (task, own) in [
        (Task::Text, text),
        (Task::Text, tokenize.clone()),
        (Task::Transcribe, transcribe),
        (Task::Speak, speak),
        (Task::GenerateImages, generate),
        (Task::Pool, pool),
        (Task::Pool, tokenize),
    ] {
        let served = own.as_object().into_iter().flatten().filter(|_| server.config_of(task).is_some());
        served.for_each(|(path, item)| paths[path] = item.clone());
    }
    let abort =
        json!({"type": "object", "properties": {"request_ids": {"type": "array", "items": {"type": "string"}}}});
    let update = json!({"type": "object", "required": ["model_path"], "properties": {
        "model_path": {"type": "string"},
        "weight_version": {"type": "string"},
        "abort_all_requests": {"type": "boolean"},
    }});
    let for_trainers = [
        ("/pause", post("Stop stepping; takes mode=abort|wait|keep and clear_cache")),
        ("/resume", post("End a pause")),
        ("/is_paused", get("Whether a pause lasts")),
        ("/sleep", post("Give back the device's memory; takes level=1|2 and mode")),
        ("/wake_up", post("Take it again; takes tags=weights and tags=kv_cache")),
        ("/is_sleeping", get("Whether any part is asleep")),
        ("/reset_prefix_cache", post("Forget every cached page")),
        ("/abort_requests", with_schema("End the listed requests, or with no parameter all", abort)),
        ("/update_weights_from_disk", with_schema("Load new weights", update)),
    ];
    for_trainers.into_iter().filter(|_| server.has_sleep_mode()).for_each(|(path, item)| paths[path] = item);
    if server.adapter_updates().is_some() {
        let load = json!({"type": "object", "required": ["lora_name", "lora_path"], "properties": {
            "lora_name": {"type": "string"},
            "lora_path": {"type": "string"},
            "load_inplace": {"type": "boolean"},
        }});
        let unload =
            json!({"type": "object", "required": ["lora_name"], "properties": {"lora_name": {"type": "string"}}});
        paths["/v1/load_lora_adapter"] = with_schema("Load an adapter from a folder or the hub", load);
        paths["/v1/unload_lora_adapter"] = with_schema("Unload an adapter", unload);
    }
    let name = json!({"name": "name", "in": "path", "required": true, "schema": {"type": "string"}});
    paths["/v1/models/{name}"]["parameters"] = json!([name]);
    json!({
        "openapi": "3.1.0",
        "info": {"title": "tokmill", "version": env!("CARGO_PKG_VERSION")},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    })
}

fn operation(summary: &str) -> Value {
    let responses = json!({
        "200": {"description": "The reply; server-sent events if the body sets `stream`"},
        "4XX": {"description": "The request's own fault, named in `error.message`"},
        "503": {"description": "Overloaded, asleep or shutting down; retry after `Retry-After` seconds"},
    });
    json!({"summary": summary, "responses": responses})
}

/// Adds a type's schema and those that it refers to, and returns a reference to it.
fn register<T: ToSchema>(schemas: &mut Map<String, Value>) -> Value {
    let mut found = vec![(T::name().into_owned(), T::schema())];
    T::schemas(&mut found);
    schemas.extend(found.into_iter().map(|(name, schema)| (name, json!(schema))));
    json!({"$ref": format!("#/components/schemas/{}", T::name())})
}
