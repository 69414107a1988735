//! Translates a Lark grammar into one regular expression, for a custom tool's input.
//!
//! The input is a JSON string in most formats of call, and llguidance can hold such a string to a pattern, but not to a
//! grammar. Most grammars of tools do not recurse, and lose nothing. In the others, a rule nests in itself only a
//! few times.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

use super::lark::check_text;

/// How often a rule may be inside itself. Fewer are tried if the pattern gets too long.
const MAX_RECURSION: usize = 6;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// Groups and rules inside each other.
const MAX_DEPTH: usize = 100;
/// Tokens of the grammar that one attempt may read, each as often as its rule is used.
const MAX_STEPS: usize = 100_000;

/// The terminals of `%import common.NAME`.
const COMMON: [(&str, &str); 18] = [
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("DECIMAL", r"[0-9]+\.[0-9]*|\.[0-9]+"),
    ("NUMBER", r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"),
    ("SIGNED_NUMBER", r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"),
    ("ESCAPED_STRING", r#""([^"\\]|\\.)*""#),
    ("LCASE_LETTER", "[a-z]"),
    ("UCASE_LETTER", "[A-Z]"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", "[a-zA-Z_][a-zA-Z0-9_]*"),
    ("WS_INLINE", r"[ \t]+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("CR", r"\r"),
    ("LF", r"\n"),
    ("NEWLINE", r"(\r?\n)+"),
];

static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let comment = r"//[^\n]*|#[^\n]*";
    let string = r#""(?:[^"\\\n]|\\.)*"i?"#;
    let regex = r"/(?:[^/\\\n]|\\.)+/[imsu]*";
    let name_or_directive = r"%?[A-Za-z_][\w.]*";
    let counts = r"\{[\d, ]+\}|~ *\d+(?: *\.\. *\d+)?";
    let sign = r"->|\.\.|\n|\S";
    Regex::new(&[comment, string, regex, name_or_directive, counts, sign].join("|")).expect("a fixed pattern")
});

pub fn to_pattern(text: &str) -> Result<String> {
    check_text("the grammar", text)?;
    let grammar = Lark::parse(text)?;
    for recursion in (1..=MAX_RECURSION).rev() {
        let mut writer = Writer { grammar: &grammar, recursion, open: Vec::new(), steps: 0, ignored: String::new() };
        let pattern = writer.start()?;
        if writer.steps <= MAX_STEPS {
            return pattern.context("no text can satisfy the grammar");
        }
    }
    bail!("the grammar is too large to enforce inside a call")
}

struct Lark<'a> {
    /// The tokens of each rule's or terminal's body.
    rules: HashMap<&'a str, Vec<&'a str>>,
    imports: HashMap<&'a str, &'static str>,
    /// The bodies of `%ignore`.
    ignored: Vec<Vec<&'a str>>,
}

impl<'a> Lark<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let tokens = TOKEN.find_iter(text).map(|token| token.as_str());
        let tokens: Vec<_> = tokens.filter(|token| !token.starts_with("//") && !token.starts_with('#')).collect();
        let mut statements: Vec<Vec<&str>> = Vec::new();
        for line in tokens.split(|&token| token == "\n").filter(|line| !line.is_empty()) {
            match statements.last_mut().filter(|_| line[0] == "|") {
                Some(statement) => statement.extend(line),
                None => statements.push(line.to_vec()),
            }
        }

        let mut grammar = Self { rules: HashMap::new(), imports: HashMap::new(), ignored: Vec::new() };
        for statement in statements {
            match statement.as_slice() {
                ["%ignore", body @ ..] => grammar.ignored.push(body.to_vec()),
                ["%import", "common", "(", names @ .., ")"] => {
                    names.iter().filter(|&&name| name != ",").try_for_each(|name| grammar.import(name, name))?;
                }
                ["%import", path, "->", alias] => grammar.import(path.trim_start_matches("common."), alias)?,
                ["%import", path] => {
                    grammar.import(path.trim_start_matches("common."), path.trim_start_matches("common."))?
                }
                // A number after a dot is the rule's priority.
                [name, ":", body @ ..] | ["?" | "!", name, ":", body @ ..] => {
                    grammar.rules.insert(name.split('.').next().unwrap_or(name), body.to_vec());
                }
                _ => {
                    bail!("the grammar's line {:.64} is not supported in a tool", format!("{:?}", statement.join(" ")))
                }
            }
        }
        Ok(grammar)
    }

    fn import(&mut self, name: &str, alias: &'a str) -> Result<()> {
        let known = COMMON.iter().find(|known| known.0 == name);
        self.imports.insert(alias, known.with_context(|| format!("the grammar cannot import {name:.64}"))?.1);
        Ok(())
    }
}

/// Each method gives a pattern, or none for what only a deeper recursion could match.
struct Writer<'a> {
    grammar: &'a Lark<'a>,
    recursion: usize,
    /// The rules that are being written, and "(" for each group.
    open: Vec<&'a str>,
    steps: usize,
    /// What may stand before each terminal of a rule.
    ignored: String,
}

impl<'a> Writer<'a> {
    fn start(&mut self) -> Result<Option<String>> {
        let mut ignored = Vec::new();
        for body in &self.grammar.ignored {
            ignored.extend(self.whole(body, true)?);
        }
        if !ignored.is_empty() {
            self.ignored = format!("(?:{})*", ignored.join("|"));
        }
        self.name("start", false)
    }

    fn name(&mut self, name: &'a str, in_terminal: bool) -> Result<Option<String>> {
        if let Some(pattern) = self.grammar.imports.get(name) {
            return Ok(Some((*pattern).into()));
        }
        let body = self.grammar.rules.get(name);
        let body = body.with_context(|| format!("the grammar uses {name:.64}, but does not define it"))?;
        if self.open.iter().filter(|&&open| open == name).count() == self.recursion {
            return Ok(None);
        }
        self.open.push(name);
        let pattern = self.whole(body, in_terminal || is_terminal(name));
        self.open.pop();
        pattern
    }

    fn whole(&mut self, mut tokens: &[&'a str], in_terminal: bool) -> Result<Option<String>> {
        let pattern = self.alternatives(&mut tokens, in_terminal)?;
        ensure!(tokens.is_empty() || self.steps > MAX_STEPS, "the grammar has a bracket too many");
        Ok(pattern)
    }

    /// Reads up to a closing bracket.
    fn alternatives(&mut self, tokens: &mut &[&'a str], in_terminal: bool) -> Result<Option<String>> {
        let mut options = Vec::new();
        let mut sequence = Some(String::new());
        while let Some(token) = tokens.first().filter(|token| ![")", "]"].contains(token)) {
            self.steps += 1;
            let bytes = options.iter().chain(&sequence).map(String::len).sum::<usize>();
            if self.steps > MAX_STEPS || self.open.len() > MAX_DEPTH || bytes > MAX_PATTERN_BYTES {
                self.steps = MAX_STEPS + 1;
                return Ok(None);
            }
            match *token {
                "|" => {
                    options.extend(sequence.replace(String::new()));
                    *tokens = &tokens[1..];
                }
                // An alias only names a branch of the parse tree.
                "->" => *tokens = tokens.get(2..).unwrap_or_default(),
                _ => {
                    let item = self.item(tokens, in_terminal)?;
                    sequence = sequence.zip(item).map(|(sequence, item)| sequence + &item);
                }
            }
        }
        options.extend(sequence);
        Ok((!options.is_empty()).then(|| options.join("|")))
    }

    /// One atom, and how often it repeats.
    fn item(&mut self, tokens: &mut &[&'a str], in_terminal: bool) -> Result<Option<String>> {
        let token = tokens[0];
        *tokens = &tokens[1..];
        let is_group = matches!(token, "(" | "[");
        let is_name = token.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
        let mut atom = if is_group {
            self.open.push("(");
            let inside = self.alternatives(tokens, in_terminal)?;
            self.open.pop();
            *tokens = tokens.get(1..).context("the grammar has a bracket that is not closed")?;
            if token == "[" { Some(inside.map_or(String::new(), |inside| format!("(?:{inside})?"))) } else { inside }
        } else if is_name {
            self.name(token, in_terminal)?
        } else {
            Some(literal_pattern(token, tokens)?)
        };
        if !in_terminal && !is_group && (!is_name || is_terminal(token)) && !self.ignored.is_empty() {
            atom = atom.map(|atom| format!("{}(?:{atom})", self.ignored));
        }

        let repeat = match tokens.first().copied() {
            Some(sign @ ("?" | "*" | "+")) => sign.to_owned(),
            Some(counts) if counts.len() > 1 && counts.starts_with(['{', '~']) => {
                let counts = counts.trim_matches(['{', '}', '~']).replace("..", ",").replace(' ', "");
                format!("{{{}{counts}}}", if counts.starts_with(',') { "0" } else { "" })
            }
            _ => return Ok(atom.map(|atom| format!("(?:{atom})"))),
        };
        *tokens = &tokens[1..];
        let may_be_absent = ["?", "*", "{0"].iter().any(|start| repeat.starts_with(start));
        Ok(atom.map(|atom| format!("(?:{atom}){repeat}")).or(may_be_absent.then(String::new)))
    }
}

fn is_terminal(name: &str) -> bool {
    name.trim_start_matches('_').starts_with(char::is_uppercase)
}

/// A regex, a string, or a range of characters whose second half is next in `tokens`.
fn literal_pattern(token: &str, tokens: &mut &[&str]) -> Result<String> {
    if let Some((pattern, flags)) = token.strip_prefix('/').and_then(|rest| rest.rsplit_once('/')) {
        return Ok(format!("(?{flags}:{pattern})"));
    }
    let escaped = |token: &str| {
        let text: String = serde_json::from_str(token.trim_end_matches('i'))
            .ok()
            .with_context(|| format!("{token:.64} is not supported in a tool's grammar"))?;
        anyhow::Ok(regex::escape(&text))
    };
    if let ["..", last, rest @ ..] = *tokens {
        *tokens = rest;
        return Ok(format!("[{}-{}]", escaped(token)?, escaped(last)?));
    }
    Ok(if token.ends_with('i') { format!("(?i:{})", escaped(token)?) } else { escaped(token)? })
}
