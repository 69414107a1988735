//! Groups a segment's tokens into words, where OpenAI and transformers do.

use std::ops::Range;

/// In these languages, a word is each run of tokens that ends with a whole character.
const WITHOUT_SPACES: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];

// A piece of text is a mark of one of these kinds if it occurs in the list.
const PUNCTUATION: &str = r##"!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~"##;
const OPENING_MARKS: &str = "\"'“¡¿([{-";
const CLOSING_MARKS: &str = "\"'.。,，!！?？:：”)]}、";

#[derive(Debug)]
pub struct Span {
    /// With the space before it.
    pub text: String,
    pub tokens: Range<usize>,
}

/// `tokens` has the bytes of each, and `language` is the text's ISO code.
pub fn split(tokens: &[&[u8]], language: &str) -> Vec<Span> {
    let mut words = whole_characters(tokens);
    if !WITHOUT_SPACES.contains(&language) {
        words = merge(words, |_, next| !next.starts_with(' ') && !PUNCTUATION.contains(next.trim()));
    }
    words = merge(words, |last, _| last.starts_with(' ') && OPENING_MARKS.contains(last.trim()));
    merge(words, |last, next| !last.ends_with(' ') && CLOSING_MARKS.contains(next))
}

/// The shortest runs of tokens that cut no character in two.
fn whole_characters(tokens: &[&[u8]]) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut start = 0;
    for end in 1..=tokens.len() {
        let is_continued = tokens.get(end).is_some_and(|next| matches!(next.first(), Some(0x80..0xc0)));
        if !is_continued {
            spans.push(Span { text: String::from_utf8_lossy(&tokens[start..end].concat()).into(), tokens: start..end });
            start = end;
        }
    }
    spans
}

/// Joins each two neighbours whose texts pass the test.
fn merge(spans: Vec<Span>, belong_together: impl Fn(&str, &str) -> bool) -> Vec<Span> {
    let mut merged = Vec::<Span>::new();
    let mut last_text = String::new();
    for span in spans {
        match merged.last_mut() {
            Some(word) if belong_together(&last_text, &span.text) => {
                word.text += &span.text;
                word.tokens.end = span.tokens.end;
            }
            _ => merged.push(Span { text: span.text.clone(), tokens: span.tokens }),
        }
        last_text = span.text;
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn punctuation_joins_the_word_that_it_opens_or_closes() {
        let tokens = [" He", " said", ",", " (", " \"", "un", "fair", "\"", ")", " well", "-", "known", "."];
        let words = split(&tokens.map(str::as_bytes), "en");
        let texts: Vec<&str> = words.iter().map(|word| word.text.as_str()).collect();
        assert_eq!(texts, [" He", " said,", " ( \"unfair\")", " well", "-known."]);
        assert_eq!(words[2].tokens, 3..9);
    }

    #[test]
    fn a_language_without_spaces_is_cut_between_whole_characters() {
        let bytes = "你好世界。".as_bytes();
        let tokens = [&bytes[..6], &bytes[6..8], &bytes[8..9], &bytes[9..12], &bytes[12..]];
        let words = |language| Vec::from_iter(split(&tokens, language).into_iter().map(|it| (it.text, it.tokens)));
        assert_eq!(words("zh"), [("你好".into(), 0..1), ("世".into(), 1..3), ("界。".into(), 3..5)]);
        assert_eq!(words("en"), [("你好世界。".into(), 0..5)]);
    }
}
