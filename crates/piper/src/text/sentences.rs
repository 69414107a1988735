//! Cuts text into sentences as it is written, so that speech can start before the text ends.

/// The longest sentence that [`Sentences`] gives. It is about 20 seconds of speech.
const MAX_SENTENCE_CHARS: usize = 300;
/// These end a sentence when a space follows.
const STOPS: [char; 7] = ['.', '!', '?', '…', '।', '؟', '۔'];
/// These need no space.
const WIDE_STOPS: [char; 4] = ['。', '！', '？', '｡'];
const CLOSERS: [char; 13] = ['"', '\'', ')', ']', '*', '_', '”', '’', '»', '」', '』', '）', '】'];
/// Abbreviations that usually come before a capital or a number.
const ABBREVIATIONS: &str = "Mr Mrs Ms Dr Prof St Mt Jr Sr Gen Gov Sen Rep Rev Capt Col Lt Sgt Fig Vol Jan Feb Aug \
    Sept Oct Nov Dec vs cf ca pp approx";

/// Looks at one character at a time, so the way that the text was cut into pushes cannot matter.
#[derive(Default)]
pub struct Sentences {
    pending: String,
}

impl Sentences {
    /// The sentences that `text` completes, trimmed. A stop counts once the character after its spaces is known.
    pub fn push(&mut self, text: &str) -> Vec<String> {
        let mut done = Vec::new();
        for next in text.chars() {
            if matches!(next, '\n' | '\r' | '\u{2028}' | '\u{2029}') || sentence_ends_before(&self.pending, next) {
                done.extend(self.take(self.pending.len()));
            } else if self.pending.chars().count() == MAX_SENTENCE_CHARS {
                done.extend(self.take(cut_point(&self.pending)));
            }
            if !next.is_whitespace() {
                self.pending.push(next);
            } else if !self.pending.is_empty() && !self.pending.ends_with(' ') {
                self.pending.push(' ');
            }
        }
        done
    }

    pub fn finish(mut self) -> Option<String> {
        self.take(self.pending.len())
    }

    fn take(&mut self, len: usize) -> Option<String> {
        Some(self.pending.drain(..len).as_str().trim().to_owned()).filter(|sentence| !sentence.is_empty())
    }
}

fn sentence_ends_before(pending: &str, next: char) -> bool {
    let body = pending.trim_end().trim_end_matches(CLOSERS);
    if body.ends_with(WIDE_STOPS) {
        return !WIDE_STOPS.contains(&next) && !CLOSERS.contains(&next);
    }
    let stopped = body.ends_with(STOPS) && pending.ends_with(' ') && !next.is_whitespace() && !next.is_lowercase();
    let numbers_an_item = |number: &str| number.len() < 3 && number.chars().all(|c| c.is_ascii_digit());
    stopped && !body.strip_suffix('.').is_some_and(|before| ends_with_abbreviation(before) || numbers_an_item(before))
}

/// Whether a dot after `text` belongs to its last word: a title, an initial, or letters with dots between them.
pub fn ends_with_abbreviation(text: &str) -> bool {
    let word = text.rsplit(|c: char| !c.is_alphanumeric() && !".'’".contains(c)).next().unwrap_or_default();
    let letter = |part: &str| part.parse().is_ok_and(char::is_alphabetic);
    let initial = word != "I" && word.parse().is_ok_and(char::is_uppercase);
    initial || word.contains('.') && word.split('.').all(letter) || ABBREVIATIONS.split(' ').any(|known| known == word)
}

/// Where to cut an overlong sentence: after its last clause, unless that leaves a stub, or else after its last word.
fn cut_point(text: &str) -> usize {
    let after = |mark: &str| text.rfind(mark).map(|at| at + mark.len());
    let clause = [", ", "; ", ": ", ". ", "—", "，", "、", "；", "："].into_iter().filter_map(after).max();
    clause.filter(|&at| at > text.len() / 4).or(after(" ")).unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split<'a>(pushes: impl IntoIterator<Item = &'a str>) -> Vec<String> {
        let mut sentences = Sentences::default();
        let mut all: Vec<_> = pushes.into_iter().flat_map(|text| sentences.push(text)).collect();
        all.extend(sentences.finish());
        all
    }

    /// Also checks that one push, every pair of pushes and a push for each character agree.
    fn check(text: &str, expected: &[&str]) {
        assert_eq!(split(text.split_inclusive(|_| true)), expected);
        for (at, _) in text.char_indices() {
            assert_eq!(split([&text[..at], &text[at..]]), expected, "cut at {at}");
        }
    }

    #[test]
    fn stops_end_sentences_and_keep_their_quotes() {
        check(
            "  One.  Two?! \"Three.\" So do I. It's 4. End",
            &["One.", "Two?!", "\"Three.\"", "So do I.", "It's 4.", "End"],
        );
    }

    #[test]
    fn numbers_abbreviations_and_quoted_questions_stay_whole() {
        for text in [
            "Pi is 3.14 or so.",
            "Ask Dr. Smith (or Mrs. Jones).",
            "Fruit, e.g. this, i.e. Apples, etc. and more.",
            "J. K. Rowling met the U.S. Army.",
            "1. See example.com first.",
            "\"Why?\" she asked.",
        ] {
            check(text, &[text]);
        }
    }

    #[test]
    fn newlines_and_wide_stops_end_sentences() {
        check("Title\r\n\r\n- a\n- b\n", &["Title", "- a", "- b"]);
        check("你好。「好吗？！」好", &["你好。", "「好吗？！」", "好"]);
        check(" \n\t ", &[]);
    }

    #[test]
    fn a_sentence_is_given_as_soon_as_the_next_one_starts() {
        let mut sentences = Sentences::default();
        assert!(sentences.push("Hello there. ").is_empty());
        assert_eq!(sentences.push("H"), ["Hello there."]);
    }

    #[test]
    fn an_overlong_sentence_is_cut_at_a_clause_or_a_space_or_the_limit() {
        let words = |count| vec!["sixsix"; count].join(" ");
        check(&format!("{}, {}", words(30), words(30)), &[&(words(30) + ","), &words(30)]);
        check(&words(50), &[&words(42), &words(8)]);
        check(&"é".repeat(301), &[&"é".repeat(MAX_SENTENCE_CHARS), "é"]);
    }
}
