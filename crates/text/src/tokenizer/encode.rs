//! Text to token ids: the encoder's own steps, a piece of the text at a time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, anyhow};
use tokenizers::{Encoding, Model, OffsetReferential, OffsetType, PreTokenizer, Token};
use tokmill_program::TokenId;

use super::Tokenizer;
use super::cuts::{Cut, Cuts};
use super::prompt::{Mask, Prompt};

/// A piece ends at the first cut after this many bytes.
const PIECE_BYTES: usize = 8 << 10;

struct Piece {
    /// Where the encoder starts. The tokens of what is before `bytes` are dropped.
    from: usize,
    bytes: Range<usize>,
}

impl Tokenizer {
    /// Special tokens in the text count as such. `add_special_tokens` adds what the tokenizer puts around a text, but
    /// no BOS to one that starts with its own.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        self.encode_in_pieces(text, None, add_special_tokens, PIECE_BYTES)
    }

    /// As [`Self::encode`], but markers that a client spelled become the tokens of plain text.
    pub fn encode_prompt(&self, prompt: &Prompt, add_special_tokens: bool) -> Result<Vec<TokenId>> {
        self.encode_in_pieces(&prompt.text, prompt.mask.as_ref(), add_special_tokens, PIECE_BYTES)
    }

    /// The most bytes of a prompt that are encoded at once. It is a few KiB, unless the text has a longer word.
    pub fn longest_piece(&self, prompt: &Prompt) -> usize {
        let pieces = self.pieces(&prompt.text, prompt.mask.as_ref(), PIECE_BYTES);
        pieces.map(|piece| piece.bytes.len()).max().unwrap_or(0)
    }

    fn pieces(&self, text: &str, mask: Option<&Mask>, least_bytes: usize) -> impl Iterator<Item = Piece> {
        let mut next = Some((0, 0));
        std::iter::from_fn(move || {
            let (from, start) = next?;
            let mut cut = None;
            if text.len() > start + least_bytes {
                let cuts = self.cuts.get_or_init(|| Cuts::new(&self.encoder));
                cut = cuts.find(text, start + least_bytes, mask.map(|mask| mask.stand_in));
            }
            next = cut.map(|(at, cut)| match cut {
                Cut::BeforeAddedToken => (at, at),
                Cut::BetweenWords => (text.floor_char_boundary(at - 1), at),
            });
            Some(Piece { from, bytes: start..next.map_or(text.len(), |(_, at)| at) })
        })
    }

    fn encode_in_pieces(
        &self,
        text: &str,
        mask: Option<&Mask>,
        add_special_tokens: bool,
        least_bytes: usize,
    ) -> Result<Vec<TokenId>> {
        let encode = || {
            let mut masked = mask.map_or(&[][..], |mask| &mask.characters).iter().copied();
            let mut ids = Vec::new();
            for Piece { from, bytes } in self.pieces(text, mask, least_bytes) {
                let dropped = self.encode_piece(&text[from..bytes.start], mask, &mut masked)?.len();
                ids.extend(self.encode_piece(&text[from..bytes.end], mask, &mut masked)?.into_iter().skip(dropped));
            }
            if add_special_tokens { self.frame(&ids) } else { Ok(ids) }
        };
        encode().map_err(|error| anyhow!("cannot tokenize the text: {error}"))
    }

    /// The mask is lifted once the added tokens have been found. `masked` gives the characters under it.
    fn encode_piece(
        &self,
        text: &str,
        mask: Option<&Mask>,
        masked: &mut impl Iterator<Item = char>,
    ) -> tokenizers::Result<Vec<TokenId>> {
        if text.is_empty() {
            return Ok(Vec::new());
        }
        let mut words = self.encoder.get_added_vocabulary().extract_and_normalize(self.encoder.get_normalizer(), text);
        if let Some(&Mask { stand_in, .. }) = mask {
            let masked = RefCell::new(masked);
            words.normalize(|stretch| {
                if stretch.get().contains(stand_in) {
                    stretch.map(|c| if c == stand_in { masked.borrow_mut().next().unwrap_or(c) } else { c });
                }
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.encoder.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut words)?;
        }
        let markers = mask.map_or(&[][..], |mask| &mask.markers);
        let mut ids = Vec::new();
        let mut seen: HashMap<&str, Range<usize>> = HashMap::new();
        for (word, _, added) in words.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            if let Some(added) = added {
                ids.extend(added.iter().map(|token| token.id));
            } else if let Some(earlier) = seen.get(word) {
                ids.extend_from_within(earlier.clone());
            } else {
                let start = ids.len();
                self.encode_word(word, markers, &mut ids)?;
                seen.insert(word, start..ids.len());
            }
        }
        Ok(ids)
    }

    /// Some vocabularies can merge a marker up from its letters. Then it is spelled out one character at a time.
    fn encode_word(&self, word: &str, markers: &[TokenId], ids: &mut Vec<TokenId>) -> tokenizers::Result<()> {
        let model = self.encoder.get_model();
        for token in model.tokenize(word)? {
            if markers.binary_search(&token.id).is_err() {
                ids.push(token.id);
                continue;
            }
            for c in token.value.chars() {
                ids.extend(model.tokenize(c.encode_utf8(&mut [0; 4]))?.iter().map(|token| token.id));
            }
        }
        Ok(())
    }

    /// Adds what the post-processor puts around a text.
    fn frame(&self, ids: &[TokenId]) -> tokenizers::Result<Vec<TokenId>> {
        const TEXT: TokenId = TokenId::MAX;

        let text = Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], 0);
        let frame = self.encoder.post_process(text, None, true)?;
        let frame = frame.get_ids();
        let parts: Vec<_> = frame.iter().map(|id| if *id == TEXT { ids } else { std::slice::from_ref(id) }).collect();
        let mut framed = parts.concat();
        if self.bos.is_some_and(|bos| frame.starts_with(&[bos]) && framed.starts_with(&[bos, bos])) {
            framed.remove(0);
        }
        Ok(framed)
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::json;
    use tokenizers::AddedToken;
    use tokenizers::models::bpe::{BPE, Vocab};

    use super::super::pipeline::{self, Pattern, Pipeline};
    use super::super::{byte_alphabet, merges};
    use super::*;
    use crate::config::Config;

    const PARTS: [&str; 48] = [
        "a", "b", "ab", "B", "s", "'", "'s", "1", "23", " ", " ", " ", "  ", "\n", "\r\n", "\t", "\u{a0}", ".", ",",
        "/", "-", "_", "=", "<", ">", "▁", "e", "é", "\u{301}", "\u{338}", "\u{212a}", "K", "я", "漢", "字", "。",
        "가", "\u{11a8}", "🦀", "<s>", "<s>", "<l>", "<r>", "<n>", "<a b>", "a.b", "K,", "<s",
    ];

    /// The pre-tokenizers of BERT and XLM-RoBERTa.
    const SPACED: [&str; 2] = ["BertPreTokenizer", "WhitespaceSplit"];

    fn text(rng: &mut Rng, parts: usize) -> String {
        (0..parts).map(|_| rng.choice(PARTS).unwrap()).collect()
    }

    /// Its merges are random, and join across spaces and signs too, so that a wrong cut changes the ids.
    fn tokenizer(pipeline: Pipeline, is_byte_level: bool, rng: &mut Rng) -> Tokenizer {
        let bytes: Vec<char> = byte_alphabet().collect();
        let spell = |text: &str| -> String {
            if is_byte_level {
                text.bytes().map(|byte| bytes[byte as usize]).collect()
            } else {
                text.replace(' ', "▁")
            }
        };
        let mut tokens = vec!["<unk>".to_owned()];
        tokens.extend(spell(&PARTS.concat().replace(['🦀', '字'], "")).chars().map(String::from));
        for _ in 0..300 {
            let word = spell(&text(rng, 2));
            tokens.extend(word.char_indices().map(|(at, c)| word[..at + c.len_utf8()].to_owned()));
        }
        tokens.sort();
        tokens.dedup();
        rng.shuffle(&mut tokens);
        let vocab: Vocab = tokens.iter().cloned().zip(0..).collect();
        let ranked = (0..).zip(tokens.iter().map(String::as_str));
        let merges = merges::derive(ranked, |half| vocab.contains_key(half), |a, b| a.id.cmp(&b.id));
        let model = BPE::builder().vocab_and_merges(vocab, merges).unk_token("<unk>".into()).fuse_unk(true);
        let may_add_spaces = !pipeline.pre_tokenizers.iter().any(|step| SPACED.iter().any(|&it| step["type"] == it));
        let mut encoder = pipeline.build(model.build().unwrap()).unwrap();
        let mut added = vec![
            AddedToken::from("<s>", true),
            AddedToken::from("<l>", true).lstrip(true),
            AddedToken::from("<r>", true).rstrip(true),
            AddedToken::from("<a b>", true),
        ];
        let words = ["<n>", "a.b", "K,", "  ", "s><"].map(|word| AddedToken::from(word, false).normalized(rng.bool()));
        added.extend(words.into_iter().filter(|_| rng.bool()));
        added.retain(|token| may_add_spaces || !token.content.contains(' '));
        encoder.add_tokens(added).unwrap();
        let bos = encoder.token_to_id("<s>").map(|id| (id, "<s>"));
        pipeline::frame(&mut encoder, bos, bos).unwrap();
        let mut tokenizer =
            Tokenizer::new(encoder, &Config::load(tempfile::tempdir().unwrap().path()).unwrap(), vec![]).unwrap();
        tokenizer.encoder.set_encode_special_tokens(rng.u8(..4) == 0);
        tokenizer
    }

    fn pipelines() -> Vec<(Pipeline, bool)> {
        let mut byte_level = vec![Pipeline::byte_level(None, false), Pipeline::byte_level(None, true)];
        for pattern in Pattern::ALL {
            let plain = || Pipeline::byte_level(Some(&pattern.regex()), false);
            byte_level.extend([plain(), Pipeline { normalizers: vec![json!({"type": "NFC"})], ..plain() }]);
        }
        let mut digits = Pipeline::byte_level(None, true);
        digits.pre_tokenizers.insert(0, json!({"type": "Digits", "individual_digits": true}));
        let mut inverted = Pipeline::byte_level(Some(&Pattern::Llama3.regex()), false);
        inverted.pre_tokenizers[0]["behavior"] = "Removed".into();
        inverted.pre_tokenizers[0]["invert"] = true.into();
        byte_level.extend([digits, inverted]);

        let mut sentencepiece = Vec::from(["first", "always", "never"].map(Pipeline::sentencepiece));
        let marked = vec![pipeline::replace(" ", "▁")];
        let prefixed = vec![json!({"type": "Prepend", "prepend": "▁"}), pipeline::replace(" ", "▁")];
        for normalizers in [marked, prefixed] {
            sentencepiece.push(Pipeline { normalizers, pre_tokenizers: vec![], ..Pipeline::sentencepiece("never") });
        }
        let byte_level = byte_level.into_iter().map(|pipeline| (pipeline, true));
        byte_level.chain(sentencepiece.into_iter().map(|pipeline| (pipeline, false))).collect()
    }

    #[test]
    fn a_text_that_is_cut_wherever_it_may_be_has_the_encoders_own_ids() {
        let mut rng = Rng::with_seed(1);
        for (index, (pipeline, is_byte_level)) in (0..3).flat_map(|_| pipelines().into_iter().enumerate()) {
            let tokenizer = tokenizer(pipeline, is_byte_level, &mut rng);
            let mut words = 0;
            for _ in 0..20 {
                let text = text(&mut rng, 60);
                let whole = tokenizer.encoder.encode_fast(&*text, true).unwrap();
                assert_eq!(
                    tokenizer.encode_in_pieces(&text, None, true, 1).unwrap(),
                    whole.get_ids(),
                    "{index}: {text:?}"
                );
                words += tokenizer.pieces(&text, None, 1).filter(|piece| piece.from < piece.bytes.start).count();

                let mask =
                    Mask { stand_in: '\u{e000}', characters: "<,".repeat(60).chars().collect(), markers: vec![] };
                let text = text.replace("<s", "\u{e000}s");
                let masked = |bytes| tokenizer.encode_in_pieces(&text, Some(&mask), false, bytes).unwrap();
                assert_eq!(masked(1), masked(text.len()), "{index}: {text:?}");
            }
            assert!(words > 20, "pipeline {index} was cut between words only {words} times");
        }
    }

    #[test]
    fn a_text_whose_words_all_end_at_spaces_is_cut_there() {
        let mut rng = Rng::with_seed(3);
        let [mut bert, mut roberta] = ["always"; 2].map(Pipeline::sentencepiece);
        bert.normalizers = vec![json!({"type": "Lowercase"})];
        bert.pre_tokenizers = vec![json!({"type": SPACED[0]})];
        roberta.pre_tokenizers.insert(0, json!({"type": SPACED[1]}));
        for pipeline in [bert, roberta] {
            let tokenizer = tokenizer(pipeline, false, &mut rng);
            let text = text(&mut rng, 10_000);
            assert!(tokenizer.pieces(&text, None, 1).filter(|piece| piece.from < piece.bytes.start).count() > 20);
            let whole = tokenizer.encoder.encode_fast(&*text, true).unwrap();
            assert_eq!(tokenizer.encode_in_pieces(&text, None, true, 1).unwrap(), whole.get_ids());
        }
    }

    #[test]
    fn an_unknown_expression_is_cut_only_before_added_tokens() {
        let mut rng = Rng::with_seed(2);
        let mut tokenizer = tokenizer(Pipeline::byte_level(Some(r"(?m).{1,3}"), false), true, &mut rng);
        tokenizer.encoder.set_encode_special_tokens(false);
        let text = text(&mut rng, 1000);
        assert!(tokenizer.pieces(&text, None, 1).count() > 20);
        let whole = tokenizer.encoder.encode_fast(&*text, false).unwrap();
        assert_eq!(tokenizer.encode_in_pieces(&text, None, false, 1).unwrap(), whole.get_ids());
    }
}
