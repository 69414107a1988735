// Colours the comments, strings, numbers and keywords of code. One list of keywords serves all languages but SQL.

import { branch } from "./tree.js";

/** @typedef {import("./tree.js").Tree} Tree */

const KEYWORDS = new Set(
  `and as async await break case catch class const continue def default defer del do done elif else end enum esac
   except export extends false fi final finally fn for from func function if impl implements import in interface is
   lambda let loop match mod mut new nil none not null or package pass private protected pub public raise return self
   static struct super switch then this throw trait true try type typedef use using var void while with yield
   True False None`.split(/\s+/),
);
const SQL_KEYWORDS = new Set(
  `and as by create delete distinct from group having in insert into is join left limit not null on or order select
   set table update values where with`.split(/\s+/),
);

const HASH = /(?<!\S)#.*/;
const SLASHES = /\/\/.*|\/\*[\s\S]*?(?:\*\/|$)/;
const STRING = /"""[\s\S]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|(?<![&<])'(?:\\.|[^'\\\n]){0,200}'/;

/** @type {[comment: RegExp, languages: string][]} */
const FAMILIES = [
  [HASH, "python py sh bash shell zsh console ruby rb perl r yaml yml toml dockerfile makefile julia powershell"],
  [SLASHES, "javascript js jsx typescript ts tsx json jsonc rust rs c h cpp c++ cuda csharp cs java kotlin go swift"],
  [SLASHES, "scala php dart zig wgsl glsl rhai"],
  [/\/\*[\s\S]*?(?:\*\/|$)/, "css scss"],
  [/--.*/, "sql lua haskell"],
  [/<!--[\s\S]*?(?:-->|$)/, "html xml svg"],
];

/** @type {Map<string, RegExp>} */
const PATTERNS = new Map(
  FAMILIES.flatMap(([comment, languages]) => {
    const pattern = new RegExp(`(${comment.source})|(${STRING.source})|(\\d[\\w.]*)|[A-Za-z_]\\w*`, "g");
    return languages.split(" ").map((language) => [language, pattern]);
  }),
);

/**
 * An element for each line, so that the browser lays out only the last one again as code arrives.
 * @param {string} code
 * @param {string} language
 */
export function highlight(code, language) {
  /** @type {Tree[][]} */
  const lines = [[]];
  const add = (/** @type {string} */ text, kind = "") => {
    for (const piece of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      lines[lines.length - 1].push(kind ? branch("span", [piece], { class: kind }) : piece);
      if (piece.endsWith("\n")) lines.push([]);
    }
  };
  const name = language.toLowerCase();
  const pattern = PATTERNS.get(name);
  let at = 0;
  for (const match of pattern ? code.matchAll(pattern) : []) {
    const [text, comment, string, number] = match;
    const kind = comment ? "comment" : string ? "string" : number ? "number" : isKeyword(text, name) ? "keyword" : "";
    if (!kind) continue;
    add(code.slice(at, match.index));
    add(text, kind);
    at = match.index + text.length;
  }
  add(code.slice(at));
  return lines.map((line) => branch("span", line, { class: "line" }));
}

/**
 * @param {string} word
 * @param {string} language
 */
function isKeyword(word, language) {
  return language === "sql" ? SQL_KEYWORDS.has(word.toLowerCase()) : KEYWORDS.has(word);
}
