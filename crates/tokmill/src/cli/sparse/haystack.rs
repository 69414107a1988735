//! Long documents with a pass key hidden in them.

use anyhow::{Result, ensure};
use tokmill_runtime::sampler::noise_key;

/// Each column gives a part of a sentence.
const PARTS: [[&str; 8]; 4] = [
    ["At dawn", "After the storm", "Every spring", "By noon", "Last winter", "On market day", "At dusk", "That year"],
    ["the miller", "a ferryman", "the old baker", "two shepherds", "the mayor", "a tailor", "the twins", "a sailor"],
    [
        "mended the nets",
        "painted a fence",
        "sold ripe pears",
        "counted the sheep",
        "wrote a long letter",
        "lit the lanterns",
        "dug a well",
        "sang an old song",
    ],
    [
        "by the river",
        "near the chapel",
        "in the orchard",
        "behind the barn",
        "on the bridge",
        "under the oaks",
        "at the harbour",
        "beside the mill",
    ],
];

/// A longer sentence is cut up, so that the document does not overshoot its length.
const MAX_SENTENCE_CHARS: usize = 32;

pub struct Haystack {
    pub text: String,
    pub key: String,
}

/// About `tokens` of `source`, or of made-up sentences. Over the trials, the key moves from the start to the end.
pub fn haystack(
    source: Option<&str>,
    tokens: usize,
    trial: usize,
    trials: usize,
    count_tokens: impl Fn(&str) -> Result<usize>,
) -> Result<Haystack> {
    let noise = |index: usize| noise_key(trial as u64, index) as usize;
    let made_up = |index: usize| {
        let parts: Vec<_> =
            (0..).zip(PARTS).map(|(column, all)| all[noise(4 * index + column + 1) % all.len()]).collect();
        format!("{}. ", parts.join(" "))
    };
    let characters: Vec<char> = source.unwrap_or_default().chars().collect();
    let sentences = characters.split_inclusive(|c| ".\n".contains(*c));
    let from_source: Vec<String> =
        sentences.flat_map(|sentence| sentence.chunks(MAX_SENTENCE_CHARS)).map(String::from_iter).collect();
    ensure!(source.is_none_or(|text| !text.trim().is_empty()), "the text is empty");
    let mut sentences = Vec::new();
    let mut length = 0;
    while length < tokens {
        // Counted in runs, since a tokenizer may join the end of one sentence to the start of the next.
        let sentence = |index| {
            if from_source.is_empty() { made_up(index) } else { from_source[index % from_source.len()].to_owned() }
        };
        let run: Vec<String> = (sentences.len()..sentences.len() + 4).map(sentence).collect();
        length += count_tokens(&run.concat())?.max(1);
        sentences.extend(run);
    }
    let key = (100_000 + noise(0) % 900_000).to_string();
    let place = sentences.len() * (2 * trial + 1) / (2 * trials);
    sentences.insert(place, format!("\nThe pass key is {key}. Remember it: {key} is the pass key.\n"));
    Ok(Haystack { text: sentences.concat(), key })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_moves_through_a_text_of_the_wanted_length() {
        for source in [None, Some("One two three. Four five.\nSix "), Some(&*"word ".repeat(5000))] {
            for (trial, depth) in [(0, 0.125), (3, 0.875)] {
                let words = |text: &str| Ok(text.split_whitespace().count());
                let Haystack { text, key } = haystack(source, 2000, trial, 4, words).unwrap();
                assert!((1800..2100).contains(&words(&text).unwrap()));
                assert!((text.find(&key).unwrap() as f64 / text.len() as f64 - depth).abs() < 0.02);
            }
        }
    }
}
