//! From texts, pairs and conversations to the tokens that a pooling model was trained on.

use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::{Map, Value, json};
use tokmill_engine::TokenId;
use tokmill_models::parts::Output;
use tokmill_stages::{Pooler, Sequence};
use tokmill_text::{Chat, ChatRenderer, ChatTemplate, Formats, Frame, Slot};

use super::prompts;
use super::query::{PoolingFields, PoolingInput};
use super::truncation::{Place, Text, Truncation, difference};
use crate::encode::encode;
use crate::error::{Result, invalid, require};
use crate::query::{Prompt, Side};
use crate::workers::map_texts;
use crate::{ModelConfig, limits};

/// How a prompt in ChatML starts, as the template for "yes" or "no" does.
const TURN_START: &str = "<|im_start|>";

/// What goes around a model's texts.
pub struct Formatter {
    single: Frame,
    /// Or why the tokenizer has none.
    pair: Result<Frame, String>,
    renderer: Option<ChatRenderer>,
    pairs: PairFormat,
    variables: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum PairFormat {
    Frame,
    /// The model's chat template.
    Template,
    /// That of `--chat-template`. As in vLLM, the tokenizer adds its special tokens.
    GivenTemplate,
    /// The one that is built in for a model that answers "yes" or "no".
    YesOrNo,
}

impl Formatter {
    pub fn new(path: &Path, config: &ModelConfig, pooler: &Pooler) -> anyhow::Result<Self> {
        let Pooler { tokenizer, inputs, .. } = pooler;
        let mut template = ChatTemplate::load(path, config.chat_template.as_deref())?;
        let renders_all = inputs.template_variables.is_some();
        ensure!(template.is_some() || !renders_all, "the model's inputs go through a chat template, and it has none");
        let pairs = match inputs.pair_template {
            _ if config.chat_template.is_some() => PairFormat::GivenTemplate,
            _ if renders_all || template.as_ref().is_some_and(ChatTemplate::takes_pairs) => PairFormat::Template,
            Some(text) => {
                let lacking =
                    "the model's tokenizer is not Qwen's, so give the prompt for its pairs with --chat-template";
                tokenizer.token_id(TURN_START).context(lacking)?;
                template = ChatTemplate::load(path, Some(text))?;
                PairFormat::YesOrNo
            }
            None => PairFormat::Frame,
        };
        let formats = Formats::new(template.as_ref(), None, None)?;
        let mut variables = inputs.template_variables.clone().unwrap_or_default();
        variables.extend(config.chat_template_kwargs.clone());
        Ok(Self {
            single: tokenizer.frame_for(1)?,
            pair: tokenizer.frame_for(2).map_err(|error| error.to_string()),
            renderer: template.map(|template| ChatRenderer::new(template, tokenizer, &formats)).transpose()?,
            pairs,
            variables,
        })
    }

    /// One text's ids, which are neither cut nor refused for their number.
    pub fn whole(&self, pooler: &Pooler, text: String, fields: &PoolingFields) -> Result<Vec<TokenId>> {
        // No text that may be tokenized has more tokens.
        let truncation = Truncation::none(limits::text_bytes(pooler.max_tokens));
        let reader = Reader { formatter: self, pooler, fields, truncation };
        let prompt = prompts::choose(&pooler.inputs, fields, None)?;
        Ok(reader.singles("prompt", vec![Prompt::Text(text)], prompt, None)?.remove(0).ids)
    }

    /// An embedder gets the queries of pairs, and then their documents.
    pub fn sequences(&self, pooler: &Pooler, input: PoolingInput, fields: &PoolingFields) -> Result<Vec<Sequence>> {
        let usual_side = if pooler.tokenizer.truncates_left() { Side::Left } else { Side::Right };
        let truncation = Truncation::new(fields, pooler.max_tokens, usual_side)?;
        let reader = Reader { formatter: self, pooler, fields, truncation };
        let inputs = &pooler.inputs;
        let [query_cap, document_cap] =
            [fields.max_tokens_per_query, fields.max_tokens_per_doc].map(|cap| cap.filter(|&cap| cap > 0));
        let texts = |texts: Vec<String>| texts.into_iter().map(Prompt::Text).collect();
        match input {
            PoolingInput::Prompts(all) => reader.singles("input", all, prompts::choose(inputs, fields, None)?, None),
            PoolingInput::Messages(messages) => Ok(vec![reader.conversation(messages)?]),
            PoolingInput::Pairs { queries, documents } if matches!(pooler.output, Output::Embedding { .. }) => {
                let prompt = prompts::choose(inputs, fields, Some(prompts::QUERY))?;
                let mut sequences = reader.singles("queries", texts(queries), prompt, query_cap)?;
                let prompt = prompts::for_role(inputs, prompts::DOCUMENT);
                sequences.extend(reader.singles("documents", texts(documents), prompt, document_cap)?);
                Ok(sequences)
            }
            PoolingInput::Pairs { queries, documents } => {
                let prompt = prompts::choose(inputs, fields, None)?;
                let pairs: Vec<[&str; 2]> = queries.iter().cycle().zip(&documents).map(|(a, b)| [&a[..], b]).collect();
                let bytes = pairs.iter().map(|[query, document]| prompt.len() + query.len() + document.len()).sum();
                map_texts(pairs, bytes, |index, pair| reader.pair(index, prompt, pair, [query_cap, document_cap]))
            }
        }
    }
}

/// Reads the inputs of one request.
struct Reader<'a> {
    formatter: &'a Formatter,
    pooler: &'a Pooler,
    fields: &'a PoolingFields,
    truncation: Truncation,
}

/// A client's text, or as much of it as can matter, and the most tokens that it may keep.
type Part<'t> = (&'t str, Option<usize>);

impl Reader<'_> {
    fn singles(
        &self,
        field: &'static str,
        all: Vec<Prompt>,
        prompt: &str,
        most: Option<usize>,
    ) -> Result<Vec<Sequence>> {
        let bytes = all.iter().map(|it| if let Prompt::Text(text) = it { prompt.len() + text.len() } else { 0 }).sum();
        map_texts(all, bytes, |index, input| {
            let mut place = Place { field, index, is_clipped: false };
            let text = match input {
                Prompt::Text(text) => text,
                Prompt::Tokens(ids) => return self.given_ids(ids, place),
            };
            let text = self.clip(&text, &mut place)?;
            if self.pooler.inputs.template_variables.is_some() {
                return self.templated(prompt, &["user"], &[(text, most)], false, place);
            }
            self.framed(&self.formatter.single, prompt, &[(text, most)], place)
        })
    }

    fn pair(
        &self,
        index: usize,
        prompt: &str,
        [query, document]: [&str; 2],
        most: [Option<usize>; 2],
    ) -> Result<Sequence> {
        let mut place = Place { field: "documents", index, is_clipped: false };
        let parts = [(self.clip(query, &mut place)?, most[0]), (self.clip(document, &mut place)?, most[1])];
        match self.formatter.pairs {
            // Clients of vLLM put this prompt around their texts themselves.
            PairFormat::YesOrNo if query.starts_with(TURN_START) => self.framed(&Frame::bare(2), "", &parts, place),
            PairFormat::Frame => {
                let frame = self.formatter.pair.as_ref().map_err(|why| invalid("model", why))?;
                self.framed(frame, prompt, &parts, place)
            }
            format => {
                self.templated(prompt, &["query", "document"], &parts, format == PairFormat::GivenTemplate, place)
            }
        }
    }

    /// Ids get no prompt and no special tokens. Any of the latter that they have already outlast a cut.
    fn given_ids(&self, ids: Vec<TokenId>, place: Place) -> Result<Sequence> {
        for (name, given) in [("instruction", &self.fields.instruction), ("prompt_name", &self.fields.prompt_name)] {
            require!(given.is_none(), name, "{name} cannot go before token ids; send text, or put its ids there");
        }
        let token = |(slot, _): &(Slot, u32)| if let Slot::Token(id) = slot { *id } else { TokenId::MAX };
        let tokens = difference(&ids, &Vec::from_iter(self.formatter.single.0.iter().map(token)));
        self.finish(Sequence { ids, ..Sequence::default() }, &[Text { tokens, most: None }], place)
    }

    /// The prompt goes before the first text, and is tokenized with it.
    fn framed(&self, frame: &Frame, prompt: &str, parts: &[Part], place: Place) -> Result<Sequence> {
        let bare = Frame::bare(parts.len());
        let frame = if self.fields.add_special_tokens == Some(false) { &bare } else { frame };
        let prompt_ids = self.encode(prompt.into(), place)?;
        let mut sequence = Sequence::default();
        let mut texts = Vec::new();
        for &(slot, kind) in &frame.0 {
            match slot {
                Slot::Token(id) => sequence.ids.push(id),
                Slot::Text(index) => {
                    let (text, most) = parts[index];
                    let (prompt, prompt_ids) = if index == 0 { (prompt, &prompt_ids[..]) } else { ("", &[][..]) };
                    let ids = self.encode([prompt, text].concat(), place)?;
                    let start = sequence.ids.len();
                    if index == 0 && self.pooler.inputs.skips_prompt && !prompt.is_empty() {
                        sequence.skipped = start + prompt_ids.len();
                    }
                    texts.push(Text { tokens: start + difference(&ids, prompt_ids).start..start + ids.len(), most });
                    sequence.ids.extend(ids);
                }
            }
            sequence.types.resize(sequence.ids.len(), kind);
        }
        self.finish(sequence, &texts, place)
    }

    /// Each text is a message with its role, after the prompt as the system's.
    fn templated(
        &self,
        prompt: &str,
        roles: &[&str],
        parts: &[Part],
        add_special_tokens: bool,
        place: Place,
    ) -> Result<Sequence> {
        let system = Some(("system", prompt)).filter(|_| !prompt.is_empty());
        let contents = system.into_iter().chain(roles.iter().copied().zip(parts.iter().map(|part| part.0)));
        let messages: Vec<Value> = contents.map(|(role, content)| json!({"role": role, "content": content})).collect();
        let render = |messages| self.render(messages, add_special_tokens, place);
        let ids = render(messages.clone())?;
        let mut texts: Vec<Text> = Vec::new();
        if self.truncation.cuts(ids.len()) || parts.iter().any(|part| part.1.is_some()) {
            for (index, &(_, most)) in (messages.len() - parts.len()..).zip(parts) {
                texts.push(Text { tokens: difference(&ids, &render(with_stand_in(&messages, index))?), most });
            }
            texts.sort_by_key(|text| text.tokens.start);
            let are_apart = texts.windows(2).all(|both| both[0].tokens.end <= both[1].tokens.start);
            require!(are_apart, place.field, "this model's template mixes a pair's texts, so they cannot be cut");
        }
        self.finish(Sequence { ids, ..Sequence::default() }, &texts, place)
    }

    fn conversation(&self, mut messages: Vec<Value>) -> Result<Sequence> {
        let place = Place { field: "messages", index: messages.len() - 1, is_clipped: false };
        let mut parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        require!(parts.all(|part| part["type"] == "text"), "messages", "a pooling model takes only parts of type text");
        let prompt = prompts::choose(&self.pooler.inputs, self.fields, None)?;
        if !prompt.is_empty() {
            messages.insert(0, json!({"role": "system", "content": prompt}));
        }
        let render = |messages| self.render(messages, false, place);
        let ids = render(messages.clone())?;
        let mut texts = Vec::new();
        if self.truncation.cuts(ids.len()) {
            let start = difference(&ids, &render(with_stand_in(&messages, 0))?).start;
            let end = difference(&ids, &render(with_stand_in(&messages, messages.len() - 1))?).end;
            texts.push(Text { tokens: start.min(end)..end, most: None });
        }
        self.finish(Sequence { ids, ..Sequence::default() }, &texts, place)
    }

    fn render(&self, messages: Vec<Value>, add_special_tokens: bool, place: Place) -> Result<Vec<TokenId>> {
        let fields = self.fields;
        let no_template = || invalid("messages", "the model has no chat template; send input, or use --chat-template");
        let renderer = self.formatter.renderer.as_ref().ok_or_else(no_template)?;
        let mut kwargs = self.formatter.variables.clone();
        kwargs.extend(fields.chat_template_kwargs.clone().into_iter().flatten());
        let mut switch = |given: Option<bool>, name| given.unwrap_or(kwargs.remove(name) == Some(true.into()));
        let add_generation_prompt = switch(fields.add_generation_prompt, "add_generation_prompt");
        let continue_final_message = switch(fields.continue_final_message, "continue_final_message");
        let chat = Chat { messages, add_generation_prompt, continue_final_message, kwargs, ..Chat::default() };
        let rendered = renderer.render(&chat).map_err(|error| invalid(place.field, error))?;
        let add_special_tokens = fields.add_special_tokens.unwrap_or(add_special_tokens);
        encode(&self.pooler.tokenizer, self.pooler.max_tokens, place.field, &rendered, add_special_tokens)
    }

    fn encode(&self, text: String, place: Place) -> Result<Vec<TokenId>> {
        encode(&self.pooler.tokenizer, self.pooler.max_tokens, place.field, &text.into(), false)
    }

    /// The part of a long text that is enough to fill the context, from the end that would be kept.
    fn clip<'t>(&self, text: &'t str, place: &mut Place) -> Result<&'t str> {
        /// Far more than a cut through a word or a marker can change.
        const TOKENS_PER_CUT: usize = 64;
        /// Real text has about four.
        const LIKELY_BYTES_PER_TOKEN: usize = 8;

        let enough = self.truncation.context + TOKENS_PER_CUT;
        let mut bytes = LIKELY_BYTES_PER_TOKEN * enough;
        while bytes < text.len().min(limits::text_bytes(self.truncation.context)) {
            let part = match self.truncation.side {
                Side::Left => &text[text.ceil_char_boundary(text.len() - bytes)..],
                Side::Right => &text[..text.floor_char_boundary(bytes)],
            };
            if self.encode(part.into(), *place)?.len() >= enough {
                place.is_clipped = true;
                return Ok(part);
            }
            bytes *= 4;
        }
        Ok(text)
    }

    fn finish(&self, sequence: Sequence, texts: &[Text], place: Place) -> Result<Sequence> {
        let (Place { field, index, .. }, vocab) = (place, self.pooler.vocab);
        if let Some(id) = sequence.ids.iter().find(|&&id| id as usize >= vocab) {
            let message = format!(
                "{field}[{index}] holds token id {id}, and this model's largest is {}; send text, or ids from its own tokenizer",
                vocab - 1
            );
            return Err(invalid(field, message));
        }
        self.truncation.fit(sequence, texts, place)
    }
}

/// The same conversation with another text in one message. Where its tokens differ is where that text lies.
fn with_stand_in(messages: &[Value], index: usize) -> Vec<Value> {
    let mut messages = messages.to_vec();
    messages[index]["content"] = "x".into();
    messages
}
