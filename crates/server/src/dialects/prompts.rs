//! Reads a field that is a string, a list of token ids, or a list of either.

use std::fmt;

use serde::de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer};
use serde::{Deserialize, Deserializer};
use tokmill_engine::TokenId;
use tokmill_frontend::Prompt;

/// Up to `LIMIT` of them.
pub struct Prompts<const LIMIT: usize>(pub Vec<Prompt>);

impl<'de, const LIMIT: usize> Deserialize<'de> for Prompts<LIMIT> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shapes {
            limit: usize,
        }
        impl<'de> Visitor<'de> for Shapes {
            type Value = Vec<Prompt>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a string or a list")
            }

            fn visit_str<E>(self, text: &str) -> Result<Vec<Prompt>, E> {
                Ok(vec![Prompt::Text(text.into())])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut members: A) -> Result<Vec<Prompt>, A::Error> {
                let (mut tokens, mut prompts) = (Vec::new(), Vec::new());
                while let Some(member) = members.next_element()? {
                    match member {
                        Member::Token(id) => tokens.push(id),
                        Member::Prompt(prompt) => prompts.push(prompt),
                    }
                    if !tokens.is_empty() && !prompts.is_empty() {
                        return Err(de::Error::custom("it mixes token ids with prompts; give a list of one kind"));
                    }
                    if prompts.len() > self.limit {
                        let limit = self.limit;
                        return Err(de::Error::custom(format!("there are too many prompts; the limit is {limit}")));
                    }
                }
                Ok(if prompts.is_empty() { vec![Prompt::Tokens(tokens)] } else { prompts })
            }
        }
        deserializer.deserialize_any(Shapes { limit: LIMIT }).map(Self)
    }
}

/// A member of the list. An untagged enum would try each shape on each of a long prompt's ids.
enum Member {
    Token(TokenId),
    Prompt(Prompt),
}

impl<'de> Deserialize<'de> for Member {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Shapes;
        impl<'de> Visitor<'de> for Shapes {
            type Value = Member;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a token id, a string or a list of token ids")
            }

            fn visit_u64<E: de::Error>(self, id: u64) -> Result<Member, E> {
                id.try_into().map(Member::Token).map_err(|_| E::custom(format!("{id} is outside the vocabulary")))
            }

            fn visit_str<E>(self, text: &str) -> Result<Member, E> {
                Ok(Member::Prompt(Prompt::Text(text.into())))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, ids: A) -> Result<Member, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(ids)).map(|ids| Member::Prompt(Prompt::Tokens(ids)))
            }
        }
        deserializer.deserialize_any(Shapes)
    }
}
