//! Finds the clauses of a sentence. A voice was trained with the mark that ends each, which `espeak-ng` does not print.

use super::sentences::ends_with_abbreviation;

/// What may follow a mark that ends a clause, besides a space.
const BRACKETS: &str = "()[]{}<>\"'`«»‘’“”„";

#[derive(Debug, PartialEq)]
pub struct Clause<'a> {
    pub text: &'a str,
    /// What the voice is given after the clause's phonemes.
    pub mark: &'static str,
}

/// Follows espeak's own rules for where a clause ends, but for the dot of an abbreviation.
pub fn clauses(text: &str) -> Vec<Clause<'_>> {
    let mut all = Vec::new();
    let mut start = 0;
    for (at, symbol) in text.char_indices() {
        let end = at + symbol.len_utf8();
        if let Some(mark) = mark(&text[start..at], symbol, &text[end..]) {
            all.push(Clause { text: &text[start..end], mark });
            start = end;
        }
    }
    if start < text.len() {
        all.push(Clause { text: &text[start..], mark: "" });
    }
    all
}

/// What the voice is given for `symbol`, if that ends a clause.
fn mark(before: &str, symbol: char, after: &str) -> Option<&'static str> {
    let stands_apart =
        after.chars().next().is_none_or(|next| next.is_whitespace() || next == '?' || BRACKETS.contains(next));
    let sentence_continues = || {
        let next = after.trim_start().chars().next();
        next.is_some_and(|next| next.is_lowercase() || ends_with_abbreviation(before))
    };
    Some(match symbol {
        '.' if before.ends_with("..") && !after.starts_with('.') => " ",
        '…' => " ",
        '。' | '｡' | '।' => ".",
        '！' => "!",
        '？' => "?",
        '，' | '、' => ", ",
        '：' => ": ",
        '；' => "; ",
        _ if !stands_apart => return None,
        '.' | '۔' if !sentence_continues() => ".",
        '!' if before.trim_end_matches('!').ends_with('?') => "?",
        '!' => "!",
        '?' | '؟' => "?",
        ',' | '،' => ", ",
        ':' => ": ",
        ';' | '؛' | '–' | '—' => "; ",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> Vec<(&str, &str)> {
        clauses(text).iter().map(|clause| (clause.text, clause.mark)).collect()
    }

    #[test]
    fn each_clause_keeps_its_mark() {
        assert_eq!(split("Well, so: \"why?\""), [("Well,", ", "), (" so:", ": "), (" \"why?", "?"), ("\"", "")]);
        assert_eq!(split("好，是。"), [("好，", ", "), ("是。", ".")]);
    }

    #[test]
    fn marks_inside_numbers_and_abbreviations_end_nothing() {
        let text = "Dr. Smith paid 1,000.50 at 10:30 for tea etc. in the U.S.";
        assert_eq!(split(text), [(text, ".")]);
    }
}
