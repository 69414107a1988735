//! Whisper's decoder, as an engine: the requests that detect a window's language, test it for speech, and decode it.

use std::sync::Arc;

use tokmill_engine::{Engine, Error, Finish, Logprobs, MAX_TOP_LOGPROBS, Request, TokenId};
use tokmill_models::parts::{WhisperGeneration, WhisperTokens};
use tokmill_program::PAGE_TOKENS;
use tokmill_runtime::Embedding;
use tokmill_runtime::sampler::GREEDY_BELOW;

use super::options::TranscriptionOptions;
use super::rules::Rules;
use crate::execution::Residency;

/// Its engine reports logprobs after masks and temperature.
pub struct Decoder {
    pub engine: Engine,
    pub residency: Residency,
    pub tokens: Arc<WhisperTokens>,
    pub generation: Arc<WhisperGeneration>,
    /// The positions that the encoder's output fills.
    pub source_len: usize,
}

/// One window of sound, ready to be decoded.
pub struct Window<'a> {
    pub decoder: &'a Decoder,
    pub options: &'a TranscriptionOptions,
    /// The encoder's output.
    pub source: Embedding,
    /// The tokens before the start token: none, or a marker and earlier text.
    pub previous: Vec<TokenId>,
}

/// What the decoder wrote for a window at one temperature.
pub struct Attempt {
    /// What it had read before it drew a token.
    pub prompt: Vec<TokenId>,
    /// Without the end token.
    pub tokens: Vec<TokenId>,
    pub temperature: f32,
    /// As OpenAI has it: over the tokens and the end token, after the masks and before the temperature.
    pub avg_logprob: f32,
    /// Whether it never drew the end token.
    pub was_cut_off: bool,
    /// Whether the decoder's context ended before the text did.
    pub filled_the_context: bool,
}

impl Decoder {
    /// The positions that are left for tokens.
    pub fn text_len(&self) -> usize {
        self.engine.info().max_model_len - self.text_start()
    }

    /// Earlier text may take half of those, less its marker.
    pub fn max_previous_tokens(&self) -> usize {
        self.text_len() / 2 - 1
    }

    fn text_start(&self) -> usize {
        self.source_len.next_multiple_of(PAGE_TOKENS)
    }

    /// Without timestamps and markers.
    pub fn text(&self, tokens: &[TokenId]) -> String {
        let words: Vec<TokenId> = tokens.iter().copied().filter(|&token| token < self.tokens.end).collect();
        self.engine.tokenizer().decode(&words, true)
    }

    /// The sampling settings of the options, or else of the checkpoint.
    pub fn request(&self, options: &TranscriptionOptions) -> Request {
        let checkpoint = &self.generation;
        let max_tokens = options.max_tokens.or(checkpoint.max_new_tokens);
        Request {
            prompt: vec![self.tokens.start],
            temperature: options.temperature,
            top_k: options.top_k.or(checkpoint.top_k).unwrap_or(0),
            top_p: options.top_p.or(checkpoint.top_p).unwrap_or(1.0),
            min_p: options.min_p.or(checkpoint.min_p).unwrap_or(0.0),
            repetition_penalty: options.repetition_penalty.or(checkpoint.repetition_penalty).unwrap_or(1.0),
            presence_penalty: options.presence_penalty,
            frequency_penalty: options.frequency_penalty,
            max_tokens: max_tokens.or(Some(self.text_len())),
            min_tokens: checkpoint.min_new_tokens.min(max_tokens.unwrap_or(self.text_len())),
            ..Request::default()
        }
    }
}

impl Window<'_> {
    /// The token of the likeliest language.
    pub async fn detect_language(&self) -> Result<Option<TokenId>, Error> {
        let tokens = &self.decoder.tokens;
        let request = Request {
            prompt: vec![tokens.start],
            allowed_token_ids: Some(tokens.languages.values().copied().collect()),
            max_tokens: Some(1),
            temperature: 0.0,
            ..Request::default()
        };
        let (drawn, _) = self.run(request).await?;
        Ok(drawn.first().map(|&(token, _)| token))
    }

    /// The model's own estimate that nobody speaks.
    pub async fn no_speech_prob(&self) -> Result<f32, Error> {
        let tokens = &self.decoder.tokens;
        let request = Request {
            prompt: [&self.previous[..], &[tokens.start]].concat(),
            forced: vec![tokens.no_speech()],
            max_tokens: Some(1),
            ..Request::default()
        };
        let (scored, _) = self.run(request).await?;
        Ok(scored.first().map_or(0.0, |(_, logprobs)| logprobs.logprob.exp()))
    }

    /// `task` is the tokens between the start token and the choice of timestamps.
    pub async fn decode(
        &self,
        task: &[TokenId],
        timestamps: bool,
        temperature: f32,
        seed: Option<u64>,
    ) -> Result<Attempt, Error> {
        let Decoder { tokens: ids, generation, .. } = self.decoder;
        let mut prompt = [&self.previous[..], &[ids.start], task].concat();
        if !timestamps {
            prompt.push(ids.no_timestamps);
        }
        let capacity = self.decoder.text_len().saturating_sub(prompt.len());
        let rules = Rules { tokens: ids.clone(), generation: generation.clone(), prompt: prompt.clone(), timestamps };
        let request = Request {
            prompt: prompt.clone(),
            temperature,
            seed,
            rule: Some(Arc::new(rules)),
            logprobs: (temperature >= GREEDY_BELOW).then_some(MAX_TOP_LOGPROBS),
            ..self.decoder.request(self.options)
        };
        let (drawn, finish) = self.run(request).await?;

        let sum: f32 = drawn.iter().map(|(token, logprobs)| without_temperature(*token, logprobs, temperature)).sum();
        let tokens: Vec<TokenId> = drawn.iter().map(|&(token, _)| token).filter(|&token| token != ids.end).collect();
        Ok(Attempt {
            avg_logprob: sum / (tokens.len() + 1) as f32,
            was_cut_off: tokens.len() == drawn.len(),
            filled_the_context: finish == Some(Finish::Length) && tokens.len() == capacity,
            prompt,
            tokens,
            temperature,
        })
    }

    /// Runs a request after the window's source. All but a window's first find the source's pages in the prefix cache.
    async fn run(&self, request: Request) -> Result<(Vec<(TokenId, Logprobs)>, Option<Finish>), Error> {
        let decoder = self.decoder;
        // The ids under the source are never embedded, but a repetition penalty sees them.
        let mut prompt = vec![decoder.tokens.start; decoder.text_start()];
        prompt.extend(&request.prompt);
        let mut generation = decoder.engine.submit(Request {
            prompt,
            embeddings: vec![self.source.clone()],
            hold: Some(Arc::new(decoder.residency.acquire().await?)),
            logprobs: request.logprobs.or(Some(0)),
            cache_salt: self.options.cache_salt.clone(),
            ..request
        })?;
        let mut drawn = Vec::new();
        let mut finish = None;
        while let Some(delta) = generation.next().await.transpose()? {
            drawn.extend(delta.token.zip(delta.logprobs));
            finish = delta.finish;
        }
        Ok((drawn, finish))
    }
}

/// The token's logprob at temperature 1. For a sampled token that is an estimate, as if there were no other tokens than
/// it and the likeliest ones that the engine reported.
fn without_temperature(token: TokenId, logprobs: &Logprobs, temperature: f32) -> f32 {
    if temperature < GREEDY_BELOW {
        return logprobs.logprob;
    }
    let best = logprobs.top.first().map_or(logprobs.logprob, |&(_, logprob)| logprob);
    let logit = |logprob: f32| (logprob - best) * temperature;
    let own = logit(logprobs.logprob);
    let others: f32 = logprobs.top.iter().filter(|top| top.0 != token).map(|top| logit(top.1).exp()).sum();
    own - (own.exp() + others).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sampled_tokens_logprob_is_given_at_temperature_one() {
        // At a temperature of 0.5, probabilities of 0.75 and 0.25 become 0.9 and 0.1.
        let top = vec![(3, 0.9_f32.ln()), (4, 0.1_f32.ln())];
        let logprobs = Logprobs { logprob: 0.1_f32.ln(), top, ..Logprobs::default() };
        assert!((without_temperature(4, &logprobs, 0.5).exp() - 0.25).abs() < 1e-6);
    }
}
