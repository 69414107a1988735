//! Translates GBNF, the grammar notation of llama.cpp and XGrammar, into Lark.
//!
//! llguidance is fast inside a terminal and slow from one to the next, so every part of the grammar that does not
//! recurse becomes one terminal. A terminal takes all the text that it can, so between recursive rules a run of
//! whitespace stays outside: it would swallow a line end that the next rule needs.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::lark::literal;

/// Parentheses inside parentheses.
const MAX_DEPTH: usize = 100;
/// Rules and groups. One byte of GBNF can add a link to a chain, so its size alone would not bound the stack.
const MAX_RULES: usize = 4000;

/// A rule's alternatives, each a sequence. A group in parentheses is a rule without a name.
type Rule = Vec<Vec<Item>>;

struct Item {
    atom: Atom,
    /// `*`, `{2,5}` and so on, or nothing.
    repeat: String,
}

enum Atom {
    /// A Lark string or regex.
    Text(String),
    /// The same, where it matches only whitespace.
    Blank(String),
    Rule(usize),
}

pub fn is_gbnf(text: &str) -> bool {
    Parser::new(text).at_rule()
}

pub fn to_lark(text: &str) -> Result<String> {
    let mut parser = Parser::new(text);
    parser.grammar().map_err(|error| {
        let line = 1 + text[..text.len() - parser.rest.len()].matches('\n').count();
        anyhow!("the grammar is not valid GBNF: line {line}: {error}")
    })?;
    let Parser { rules, names, .. } = parser;
    ensure!(rules.len() <= MAX_RULES, "the grammar has {} rules and groups, the limit is {MAX_RULES}", rules.len());
    if let Some(name) = names.iter().filter(|&(_, &rule)| rules[rule].is_empty()).map(|(name, _)| name).min() {
        bail!("the grammar uses the rule {name:?}, but does not define it");
    }
    let root = *names.get("root").context("the grammar has no rule named \"root\"")?;

    let recursive = !flat_rules(&rules, |_| false)[root];
    let stays_outside = |item: &Item| recursive && matches!(item.atom, Atom::Blank(_)) && !item.repeat.is_empty();
    let flat = flat_rules(&rules, stays_outside);
    let name = |rule: usize| format!("{}{rule}", if flat[rule] { 'T' } else { 'r' });
    let is_flat = |item: &Item| !stays_outside(item) && item.rule().is_none_or(|rule| flat[rule]);
    let spell = |item: &Item| match &item.atom {
        Atom::Text(text) | Atom::Blank(text) => format!("{text}{}", item.repeat),
        Atom::Rule(rule) => format!("{}{}", name(*rule), item.repeat),
    };
    let mut lines = vec![format!("start: {}", name(root))];
    for (rule, alternatives) in rules.iter().enumerate() {
        let mut options = Vec::new();
        for sequence in alternatives {
            let mut words = Vec::new();
            for run in sequence.chunk_by(|a, b| is_flat(a) && is_flat(b)) {
                let text = run.iter().map(spell).collect::<Vec<_>>().join(" ");
                if flat[rule] || !is_flat(&run[0]) {
                    words.push(text);
                } else {
                    words.push(format!("RUN{}", lines.len()));
                    lines.push(format!("RUN{}: {text}", lines.len()));
                }
            }
            options.push(if words.is_empty() { literal("") } else { words.join(" ") });
        }
        lines.push(format!("{}: {}", name(rule), options.join(" | ")));
    }
    Ok(lines.join("\n"))
}

impl Item {
    fn rule(&self) -> Option<usize> {
        if let Atom::Rule(rule) = self.atom { Some(rule) } else { None }
    }
}

impl Atom {
    fn text(lark: String, blank: bool) -> Self {
        if blank { Self::Blank(lark) } else { Self::Text(lark) }
    }
}

/// Which rules can be terminals: those that use no rule, then those that use only such rules, and so on.
fn flat_rules(rules: &[Rule], stays_outside: impl Fn(&Item) -> bool) -> Vec<bool> {
    let mut users = vec![Vec::new(); rules.len()];
    let mut unsettled = vec![0; rules.len()];
    for (rule, alternatives) in rules.iter().enumerate() {
        unsettled[rule] = alternatives.iter().flatten().filter(|item| stays_outside(item)).count();
        for used in alternatives.iter().flatten().filter_map(Item::rule) {
            users[used].push(rule);
            unsettled[rule] += 1;
        }
    }
    let mut settled: Vec<_> = (0..rules.len()).filter(|&rule| unsettled[rule] == 0).collect();
    while let Some(rule) = settled.pop() {
        for &user in &users[rule] {
            unsettled[user] -= 1;
            settled.extend((unsettled[user] == 0).then_some(user));
        }
    }
    unsettled.iter().map(|&count| count == 0).collect()
}

struct Parser<'a> {
    rest: &'a str,
    /// A rule has no alternatives until it is defined.
    rules: Vec<Rule>,
    names: HashMap<&'a str, usize>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        Self { rest: text.trim_start_matches('\u{feff}'), rules: Vec::new(), names: HashMap::new() }
    }

    fn grammar(&mut self) -> Result<()> {
        while self.peek().is_some() {
            let name = self.name();
            ensure!(!name.is_empty() && self.eat("::="), "expected a rule, as in `name ::= ...`");
            let rule = self.named(name);
            ensure!(self.rules[rule].is_empty(), "the rule {name:?} is defined twice");
            self.rules[rule] = self.alternatives(0)?;
        }
        Ok(())
    }

    fn alternatives(&mut self, depth: usize) -> Result<Rule> {
        ensure!(depth <= MAX_DEPTH, "parentheses are nested more than {MAX_DEPTH} deep, the limit");
        let mut alternatives = Vec::new();
        loop {
            let mut sequence = Vec::new();
            while !matches!(self.peek(), None | Some('|' | ')')) && !self.at_rule() {
                let mut item = Item { atom: self.atom(depth)?, repeat: self.repeat()? };
                // Lark takes one repeat to an item.
                while matches!(self.peek(), Some('*' | '+' | '?' | '{')) {
                    item = Item { atom: Atom::Rule(self.add(vec![vec![item]])), repeat: self.repeat()? };
                }
                sequence.push(item);
            }
            alternatives.push(sequence);
            if !self.eat("|") {
                return Ok(alternatives);
            }
        }
    }

    fn atom(&mut self, depth: usize) -> Result<Atom> {
        if self.eat("\"") {
            let mut text = String::new();
            while !self.eat_here("\"") {
                text.push(self.character()?);
            }
            Ok(Atom::text(literal(&text), text.trim().is_empty()))
        } else if self.eat("[") {
            self.class()
        } else if self.eat(".") {
            Ok(Atom::Text("/(?s:.)/".into()))
        } else if self.eat("(") {
            let group = self.alternatives(depth + 1)?;
            ensure!(self.eat(")"), "a parenthesis is not closed");
            Ok(Atom::Rule(self.add(group)))
        } else {
            let name = self.name();
            ensure!(!name.is_empty(), "unexpected {:?}", self.peek().unwrap_or_default());
            Ok(Atom::Rule(self.named(name)))
        }
    }

    fn class(&mut self) -> Result<Atom> {
        let negated = self.eat_here("^");
        let mut class = String::from(if negated { "/[^" } else { "/[" });
        let mut blank = !negated;
        while !self.eat_here("]") {
            if let Some(short) = [r"\d", r"\w", r"\s"].into_iter().find(|short| self.eat_here(short)) {
                class += &llguidance::regex_to_lark(short, "dws");
                blank &= short == r"\s";
                continue;
            }
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.eat_here("-") { self.character()? } else { first };
            class += &format!(r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
            blank &= (first..=last).all(char::is_whitespace);
        }
        Ok(Atom::text(class + "]/", blank))
    }

    fn character(&mut self) -> Result<char> {
        let escaped = self.eat_here("\\");
        let c = self.rest.chars().next().context("a string or a character class is not closed")?;
        self.rest = &self.rest[c.len_utf8()..];
        let digits = match c {
            _ if !escaped || !c.is_ascii_alphanumeric() => return Ok(c),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'b' => return Ok('\x08'),
            'f' => return Ok('\x0c'),
            '0' => return Ok('\0'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => bail!("unknown escape \\{c}"),
        };
        let code = self.rest.get(..digits).and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let code = code.with_context(|| format!("\\{c} needs the {digits} hex digits of a character"))?;
        self.rest = &self.rest[digits..];
        Ok(code)
    }

    fn repeat(&mut self) -> Result<String> {
        if !self.eat("{") {
            return Ok(["*", "+", "?"].into_iter().find(|sign| self.eat(sign)).unwrap_or_default().into());
        }
        let (bounds, rest) = self.rest.split_once('}').context("a brace is not closed")?;
        let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
        let count = |text: &str| text.trim().parse::<u32>().ok().with_context(|| format!("{text:?} is not a count"));
        let max = if max.trim().is_empty() { String::new() } else { count(max)?.to_string() };
        let repeat = format!("{{{},{max}}}", count(min)?);
        self.rest = rest;
        Ok(repeat)
    }

    /// A rule runs until the next one starts, over as many lines as it likes.
    fn at_rule(&self) -> bool {
        let mut ahead = Parser::new(self.rest);
        !ahead.name().is_empty() && ahead.eat("::=")
    }

    fn name(&mut self) -> &'a str {
        self.peek();
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        let (name, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        name
    }

    fn named(&mut self, name: &'a str) -> usize {
        self.names.get(name).copied().unwrap_or_else(|| {
            self.names.insert(name, self.rules.len());
            self.add(Vec::new())
        })
    }

    fn add(&mut self, rule: Rule) -> usize {
        self.rules.push(rule);
        self.rules.len() - 1
    }

    /// Skips spaces and comments, and shows what follows.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n' && c != '\r').trim_start();
        }
        self.rest.chars().next()
    }

    fn eat(&mut self, text: &str) -> bool {
        self.peek();
        self.eat_here(text)
    }

    fn eat_here(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }
}
