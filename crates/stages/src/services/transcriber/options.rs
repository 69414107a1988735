//! What a request can choose about its transcript.

#[derive(Clone, Debug, Default)]
pub struct TranscriptionOptions {
    /// An ISO 639 code, or a language's English name. Unset, it is the checkpoint's, or else the first window decides.
    pub language: Option<String>,
    /// Into English. Without it, the checkpoint chooses the task.
    pub translate: bool,
    /// Text that the speech is taken to follow.
    pub prompt: Option<String>,
    /// Keep at most this many of the prompt's last tokens, and no more than fit. Unset, a long prompt is refused.
    pub truncate_prompt_tokens: Option<usize>,
    /// Segments get their own times, and their `no_speech_prob`. Sound that is longer than a window has times anyway.
    pub timestamps: bool,
    /// Segments get their words, with times. It needs `timestamps`.
    pub word_timestamps: bool,
    /// At 0, a window whose text repeats itself or is unlikely is decoded again at higher temperatures.
    pub temperature: f32,
    /// Unset, those further attempts are seeded from the sound.
    pub seed: Option<u64>,
    /// 0 keeps all tokens. Of these, the unset ones are the checkpoint's.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// For each window.
    pub max_tokens: Option<usize>,
    pub cache_salt: Option<String>,
}
