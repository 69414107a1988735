//! Text to phonemes, through the `espeak-ng` program.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use unicode_normalization::UnicodeNormalization;

use super::clauses::clauses;

/// espeak may print any number of lines for a clause, so each is followed by these phonemes, which no text can spell.
const DIVIDER: &str = "[[pkpkpkpk]]";

/// espeak silently drops what follows a clause's thousandth phoneme, and counts some that it does not print.
const MAX_TRUSTED_PHONEMES: usize = 700;

pub struct Phonemizer {
    voice: String,
    /// How this voice prints the divider.
    divider: String,
}

impl Phonemizer {
    pub fn new(voice: &str) -> Result<Self> {
        let divider = run_espeak(voice, &format!("{DIVIDER}\n"))?.trim().to_owned();
        ensure!(!divider.is_empty(), "espeak-ng gives no phonemes for the language {voice}; install it again");
        Ok(Self { voice: voice.into(), divider })
    }

    /// The decomposed IPA of each sentence in `text`, with the marks between its clauses.
    pub fn phonemes(&self, text: &str) -> Result<Vec<String>> {
        let text = without_commands(text);
        let clauses = clauses(&text);
        let input: String = clauses.iter().map(|clause| format!("{}\n{DIVIDER}\n", clause.text)).collect();
        let output = run_espeak(&self.voice, &input)?;
        let lines: Vec<&str> = output.lines().map(str::trim).collect();
        let mut sentences = vec![String::new()];
        for (clause, lines) in clauses.iter().zip(lines.split(|line| *line == self.divider)) {
            let phonemes = without_language_flags(self.complete(clause.text, lines.join(" "))?.trim());
            if !phonemes.is_empty() {
                sentences.last_mut().expect("it starts with one").extend(phonemes.nfd().chain(clause.mark.chars()));
            }
            if matches!(clause.mark, "." | "!" | "?") {
                sentences.push(String::new());
            }
        }
        sentences.retain(|sentence| !sentence.is_empty());
        Ok(sentences)
    }

    /// What espeak `printed` for a clause, or if that may be cut short, what it prints for each half.
    fn complete(&self, clause: &str, printed: String) -> Result<String> {
        let middle = clause.floor_char_boundary(clause.len() / 2);
        if printed.chars().count() <= MAX_TRUSTED_PHONEMES || middle == 0 {
            return Ok(printed);
        }
        let spaces = clause.trim_end().match_indices(' ').map(|(at, _)| at).filter(|&at| at > 0);
        let nearest_space = spaces.min_by_key(|at| at.abs_diff(middle));
        let (first, second) = clause.split_at(nearest_space.unwrap_or(middle));
        let pronounce = |half| {
            let printed = run_espeak(&self.voice, &format!("{half}\n"))?;
            self.complete(half, printed.trim().replace('\n', " "))
        };
        Ok(format!("{} {}", pronounce(first)?, pronounce(second)?))
    }
}

/// `input` must fit in a pipe, since nothing is read until it is written. Each line is spoken by itself.
fn run_espeak(voice: &str, input: &str) -> Result<String> {
    let mut child = Command::new("espeak-ng")
        .args(["-q", "--ipa", "-b", "1", "-v", voice])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("cannot run espeak-ng, which Piper voices need; install it, as with `apt install espeak-ng`")?;
    let written = child.stdin.take().expect("it is piped").write_all(input.as_bytes());
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "espeak-ng failed for the language {voice} ({}): {}",
        output.status,
        complaint.trim()
    );
    written?;
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Leaves espeak no commands. It would take a control character for one, and double square brackets for phonemes.
fn without_commands(text: &str) -> String {
    let harmless = |c: char| match c {
        '[' => '(',
        ']' => ')',
        c if c.is_control() => ' ',
        c => c,
    };
    text.chars().map(harmless).collect()
}

/// Drops the names of languages, as in `(en)`, that espeak puts around a foreign word.
fn without_language_flags(phonemes: &str) -> String {
    phonemes.split(['(', ')']).step_by(2).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_carry_commands() {
        assert_eq!(without_commands("[[h@'loU]] [\u{ad}[a\u{1}90S\0b\nc"), "((h@'loU)) (\u{ad}(a 90S b c");
    }

    #[test]
    #[ignore = "needs espeak-ng"]
    fn a_clause_of_many_phonemes_is_whole() {
        let espeak = Phonemizer::new("en-us").unwrap();
        let banana = espeak.phonemes("banana.").unwrap().remove(0);
        for filler in ["777777777 ".repeat(25), "🦀 ".repeat(140), "好".repeat(200)] {
            let phonemes = espeak.phonemes(&format!("{filler} banana.")).unwrap().concat();
            assert!(phonemes.ends_with(&banana), "{filler}: {phonemes}");
        }
    }

    #[test]
    fn language_flags_are_dropped() {
        assert_eq!(without_language_flags("lə (en)wˈiːkɛnd(fr) ɛ"), "lə wˈiːkɛnd ɛ");
    }
}
