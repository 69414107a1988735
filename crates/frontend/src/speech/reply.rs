//! Speaks a reply's answer while it is being written. The text goes out at once, and the finish after the last sentence.

use std::task::{Context, Poll, ready};

use tokmill_engine::Finish;
use tokmill_piper::Sentences;

use super::stream::SpeechStream;
use crate::error::Result;
use crate::reply::{Kind, Output, Reply};

pub struct ReplySpeech {
    sentences: Sentences,
    speech: SpeechStream,
    finish: Option<Finish>,
}

impl ReplySpeech {
    pub fn new(speech: SpeechStream) -> Self {
        Self { sentences: Sentences::default(), speech, finish: None }
    }

    /// Makes a file of all the samples.
    pub fn add_header(&self, samples: &mut Vec<u8>) {
        samples.splice(..0, self.speech.header(Some(samples.len() / 2)));
    }

    /// [`Reply::poll_next`] for a reply with one choice, with speech among the outputs.
    pub fn poll_next(&mut self, reply: &mut Reply, context: &mut Context) -> Poll<Option<Result<Output>>> {
        let spoken = self.speech.poll_next(context);
        if let Poll::Ready(Some(samples)) = spoken {
            return Poll::Ready(Some(samples.map(|speech| Output { speech, ..Output::default() })));
        }
        match ready!(reply.poll_next(context)?) {
            Some(mut output) => {
                let mut sentences = self.sentences.push(&output.text_of(&Kind::Text));
                if let Some(finish) = output.finish.take() {
                    self.finish = Some(finish);
                    sentences.extend(std::mem::take(&mut self.sentences).finish());
                }
                let plain = sentences.iter().map(|sentence| without_markdown(sentence));
                self.speech.add(plain.filter(|sentence| !sentence.is_empty()));
                Poll::Ready(Some(Ok(output)))
            }
            None => spoken.map(|_| Some(Ok(Output { finish: Some(self.finish.take()?), ..Output::default() }))),
        }
    }
}

/// Chat models mark headings, emphasis and code, and a voice would read those marks' names. The same signs stay where
/// they mean something else, as in `C#` and `2*3`.
fn without_markdown(sentence: &str) -> String {
    let sentence = sentence.trim_start_matches('#').strip_prefix(' ').unwrap_or(sentence).replace('`', "");
    let (mut plain, mut rest) = (String::new(), &*sentence);
    while let Some(at) = rest.find('*') {
        let (before, after) = (&rest[..at], rest[at..].trim_start_matches('*'));
        let stars = &rest[at..rest.len() - after.len()];
        let is_operator = match (before.chars().next_back(), after.chars().next()) {
            (Some(' '), Some(' ')) | (Some('0'..='9'), Some('0'..='9')) => true,
            (Some(a), Some(b)) => {
                stars == "*" && (a.is_ascii_alphanumeric() || a == ')') && (b.is_ascii_alphanumeric() || b == '(')
            }
            _ => false,
        };
        plain.extend([before, if is_operator { stars } else { "" }]);
        rest = after;
    }
    (plain + rest).trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_go_and_operators_stay() {
        let marked = ["## A **big** `cat`", "* *Note*: un**like**ly", "这是*重点*啊", "***"];
        assert_eq!(marked.map(without_markdown), ["A big cat", "Note: unlikely", "这是重点啊", ""]);
        for text in ["2*3 is 6", "4 * 5 and 2**8", "(a+b)*(c)", "#1 is C# or F#"] {
            assert_eq!(without_markdown(text), text);
        }
    }
}
