//! Translates XGrammar's structural tags, as vLLM takes them, into Lark.
//!
//! A structural tag is a tree of formats. Free text has no end of its own, so the strings that end its tag are handed
//! down to it, and each format's expression covers them too.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gbnf;
use super::lark::{any_literal, check_size, check_text, literal, regex};
use super::schema::{check_shape, json_schema};
use crate::tokenizer::Tokenizer;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    ConstString {
        value: String,
    },
    JsonSchema {
        json_schema: Value,
        style: Option<String>,
    },
    Regex {
        pattern: String,
    },
    Grammar {
        grammar: String,
    },
    AnyText {
        #[serde(default)]
        excludes: Vec<String>,
    },
    Sequence {
        elements: Vec<Format>,
    },
    Or {
        elements: Vec<Format>,
    },
    Optional {
        content: Box<Format>,
    },
    Plus {
        content: Box<Format>,
    },
    Star {
        content: Box<Format>,
    },
    Tag(Tag),
    TriggeredTags(TriggeredTags),
    TagsWithSeparator {
        tags: Vec<Tag>,
        separator: String,
        #[serde(default)]
        at_least_one: bool,
        #[serde(default)]
        stop_after_first: bool,
    },
}

#[derive(Deserialize)]
struct Tag {
    begin: String,
    content: Box<Format>,
    end: Ends,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a tag's end must be a string or a list of strings")]
enum Ends {
    One(String),
    Any(Vec<String>),
}

/// Free text, in which each trigger must go on as one of the tags that begin with it.
#[derive(Deserialize)]
struct TriggeredTags {
    triggers: Vec<String>,
    tags: Vec<Tag>,
    /// The text starts with a tag.
    #[serde(default)]
    at_least_one: bool,
    #[serde(default)]
    stop_after_first: bool,
    #[serde(default)]
    excludes: Vec<String>,
}

pub fn to_lark(tag: &Value, tokenizer: &Tokenizer) -> Result<String> {
    check_shape(tag)?;
    let format = match (&tag["format"], tag["structures"].as_array()) {
        (Value::Null, Some(structures)) => &from_structures(structures, tag),
        (Value::Null, None) => bail!("a structural tag needs a format, or structures and triggers"),
        (format, _) => format,
    };
    let format = Format::deserialize(format).context("the structural tag is malformed")?;
    let mut writer = Writer { tokenizer, rules: String::new(), count: 0 };
    let start = writer.format(&format, &[])?;
    Ok(format!("start: {start}\nANY: /(?s:.*)/\n{}", writer.rules))
}

/// The older form is one format of triggered tags.
fn from_structures(structures: &[Value], tag: &Value) -> Value {
    let convert = |structure: &Value| {
        let content = json!({"type": "json_schema", "json_schema": structure["schema"]});
        json!({"begin": structure["begin"], "content": content, "end": structure["end"]})
    };
    let tags: Value = structures.iter().map(convert).collect();
    let at_least_one = tag["at_least_one"] == true;
    json!({"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags, "at_least_one": at_least_one})
}

struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    count: usize,
}

impl Writer<'_> {
    /// Adds a rule, or a terminal if `prefix` is in capitals, and returns its name.
    fn define(&mut self, prefix: &str, attribute: &str, body: &str) -> Result<String> {
        self.count += 1;
        let name = format!("{prefix}{}", self.count);
        self.rules += &format!("{name}{attribute}: {}\n", if body.trim().is_empty() { "\"\"" } else { body });
        check_size("the structural tag", self.rules.len())?;
        Ok(name)
    }

    fn rule(&mut self, body: &str) -> Result<String> {
        self.define("r", "", body)
    }

    fn any_of(&mut self, options: Vec<String>) -> Result<String> {
        ensure!(!options.is_empty(), "the structural tag has an empty list of tags or alternatives");
        let options: Vec<_> = options.iter().map(|it| if it.trim().is_empty() { "\"\"" } else { it }).collect();
        self.rule(&options.join(" | "))
    }

    /// The format, followed by one of `ends` if there are any.
    fn format(&mut self, format: &Format, ends: &[String]) -> Result<String> {
        let body = match format {
            Format::AnyText { excludes } => {
                let free = self.free_text(&[excludes, ends].concat())?;
                return self.text_until_end(&free, ends);
            }
            Format::Sequence { elements } => return self.sequence(elements, ends),
            Format::TriggeredTags(tags) => return self.triggered_tags(tags, ends),
            Format::Or { elements } => {
                let options = elements.iter().map(|element| self.format(element, ends)).collect::<Result<_>>()?;
                return self.any_of(options);
            }
            Format::ConstString { value } => self.text(value)?,
            Format::JsonSchema { json_schema: schema, style } => {
                ensure!(style.as_deref().is_none_or(|style| style == "json"), "the only style of json_schema is json");
                let any = json!({});
                self.rule(&json_schema(if schema.is_null() || *schema == true { &any } else { schema })?)?
            }
            Format::Regex { pattern } => regex(pattern)?,
            Format::Grammar { grammar } => {
                check_text("the grammar", grammar)?;
                self.rule(&format!("%lark {{\n{}\n}}", gbnf::to_lark(grammar)?))?
            }
            Format::Optional { content } => self.repeated(content, '?')?,
            Format::Plus { content } => self.repeated(content, '+')?,
            Format::Star { content } => self.repeated(content, '*')?,
            Format::Tag(tag) => self.tag(tag, 0)?,
            Format::TagsWithSeparator { tags, separator, at_least_one, stop_after_first } => {
                let options = tags.iter().map(|tag| self.tag(tag, 0)).collect::<Result<_>>()?;
                let tag = self.any_of(options)?;
                let more =
                    if *stop_after_first { String::new() } else { format!("({} {tag})*", self.text(separator)?) };
                format!("({tag} {more}){}", if *at_least_one { "" } else { "?" })
            }
        };
        Ok(format!("{body} {}", self.ends(ends)?))
    }

    fn sequence(&mut self, mut elements: &[Format], ends: &[String]) -> Result<String> {
        let mut parts = Vec::new();
        loop {
            match elements {
                [] => parts.push(self.ends(ends)?),
                [last] => parts.push(self.format(last, ends)?),
                // Free text ends at a fixed string that follows it.
                [element, Format::ConstString { value }, rest @ ..] => {
                    parts.push(self.format(element, std::slice::from_ref(value))?);
                    elements = rest;
                    continue;
                }
                [element, rest @ ..] => {
                    parts.push(self.format(element, &[])?);
                    elements = rest;
                    continue;
                }
            }
            return self.rule(&parts.join(" "));
        }
    }

    fn repeated(&mut self, content: &Format, sign: char) -> Result<String> {
        let content = self.format(content, &[])?;
        Ok(format!("{}{sign}", self.rule(&content)?))
    }

    /// A tag, without the first `skipped` bytes of its beginning.
    fn tag(&mut self, tag: &Tag, skipped: usize) -> Result<String> {
        let ends = match &tag.end {
            Ends::One(end) => std::slice::from_ref(end),
            Ends::Any(ends) => ends,
        };
        let body = format!("{} {}", self.text(&tag.begin[skipped..])?, self.format(&tag.content, ends)?);
        self.rule(&body)
    }

    fn triggered_tags(&mut self, format: &TriggeredTags, ends: &[String]) -> Result<String> {
        let TriggeredTags { triggers, tags, at_least_one, stop_after_first, excludes } = format;
        let free = self.free_text(&[triggers, excludes, ends].concat())?;
        // Each tag at the very start, and after free text.
        let mut first = Vec::new();
        let mut later = Vec::new();
        let mut heads = vec![None; triggers.len()];
        for tag in tags {
            let index = triggers.iter().position(|trigger| !trigger.is_empty() && tag.begin.starts_with(trigger));
            let index = index.with_context(|| format!("no trigger starts the tag {:.64}", literal(&tag.begin)))?;
            let trigger = &triggers[index];
            // A trigger may be the first letters of a special token.
            let starts_special = self.pieces(&tag.begin)?.0.is_empty();
            let rest = self.tag(tag, if starts_special { 0 } else { trigger.len() })?;
            if starts_special {
                later.push(format!("{free}? {rest}"));
                first.push(rest);
                continue;
            }
            let head = match &heads[index] {
                Some(head) => head,
                None => heads[index].insert(self.text_until(&free, trigger)?),
            };
            later.push(format!("{head} {rest}"));
            first.push(format!("{} {rest}", self.text(trigger)?));
        }
        let first = self.any_of(first)?;
        let later = self.any_of(later)?;
        let end = self.ends(ends)?;
        let text_and_end = self.text_until_end(&free, ends)?;
        self.rule(&match (at_least_one, stop_after_first) {
            (true, true) => format!("{first} {end}"),
            (true, false) => format!("{first} {later}* {text_and_end}"),
            (false, true) => format!("{later} {end} | {text_and_end}"),
            (false, false) => format!("{later}* {text_and_end}"),
        })
    }

    /// A terminal for text that holds none of these strings.
    fn free_text(&mut self, excluded: &[String]) -> Result<String> {
        let excluded = any_literal(excluded.iter().map(String::as_str).filter(|text| !text.is_empty()));
        let body = if excluded.is_empty() { "ANY".into() } else { format!("ANY & ~(ANY ({excluded}) ANY)") };
        self.define("T", "", &body)
    }

    fn text_until_end(&mut self, free: &str, ends: &[String]) -> Result<String> {
        let mut options = ends.iter().map(|end| self.text_until(free, end)).collect::<Result<Vec<_>>>()?;
        options.extend(ends.is_empty().then(|| format!("{free}?")));
        self.any_of(options)
    }

    /// Free text and then `end`. They are one lazy terminal, or the text would swallow the start of `end`.
    fn text_until(&mut self, free: &str, end: &str) -> Result<String> {
        let (plain, rest) = self.pieces(end)?;
        if plain.is_empty() {
            return Ok(format!("{free}? {rest}"));
        }
        Ok(format!("{} {rest}", self.define("r", "[lazy]", &format!("{free} {}", literal(plain)))?))
    }

    fn ends(&mut self, ends: &[String]) -> Result<String> {
        if ends.is_empty() {
            return Ok(String::new());
        }
        let options = ends.iter().map(|end| self.text(end)).collect::<Result<_>>()?;
        self.any_of(options)
    }

    fn text(&self, text: &str) -> Result<String> {
        let (plain, rest) = self.pieces(text)?;
        Ok(if plain.is_empty() { rest } else { format!("{} {rest}", literal(plain)) })
    }

    /// What comes before the first special token of a text, and Lark for the rest. No string matches a special token,
    /// so it is named by its id.
    fn pieces<'t>(&self, text: &'t str) -> Result<(&'t str, String)> {
        if !text.is_empty() {
            check_text("a string of the structural tag", text)?;
        }
        let mut first = None;
        let mut lark = String::new();
        let mut rest = text;
        for token in self.tokenizer.encode(text, false)?.into_iter().filter(|&token| self.tokenizer.is_special(token)) {
            let Some((before, after)) = rest.split_once(&*String::from_utf8_lossy(self.tokenizer.token_bytes(token)))
            else {
                continue;
            };
            if first.is_some() && !before.is_empty() {
                lark += &literal(before);
            }
            first.get_or_insert(before);
            lark += &format!(" <[{token}]> ");
            rest = after;
        }
        if first.is_some() && !rest.is_empty() {
            lark += &literal(rest);
        }
        Ok((first.unwrap_or(text), lark))
    }
}
