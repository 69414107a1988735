// The Markdown within a block: emphasis, code and links. HTML stays text, and a picture becomes a link to it.

import { branch } from "./tree.js";

/** @typedef {import("./tree.js").Tree} Tree */
/**
 * @typedef {object} Opener
 * @property {string} mark
 * @property {number} length
 * @property {number} index That of its text among the trees.
 * @property {number} end Where the source goes on after it.
 */

/** The oldest of more unclosed marks stay text. It bounds both the depth of the result and the search for an opener. */
const MAX_OPENERS = 24;
/** The longest name of a reference link. */
const MAX_NAME = 100;

const SPECIAL = new RegExp(
  [
    // TeX is shown as it was written, so its marks are not emphasis.
    /\\\([^\n]{1,300}?\\\)|\\\[[^\n]{1,500}?\\\]|\$\$[^$]{1,500}\$\$/,
    // Between single dollars it is TeX if it hugs them, or has a command or a script. Two prices have neither.
    /\$(?:(?![\s\d])[^$`\n]{1,300}(?<!\s)|(?=[^$\n]{0,300}[\\^_])[^$`\n]{1,300})\$(?!\w)/,
    // Python's special names are not bold.
    /\b__[a-z]{1,20}__\b/,
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<ticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /(?<bracket>!?\[)/,
    /(?<close>\])(?:\( ?<?(?<target>(?:[^\s()<>]|\([^\s()]{0,200}\)){0,2000})>?(?: "[^"\n]{0,300}")? ?\))?/,
    /<(?<angled>(?:https?|mailto):[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()[\]`*"\u3000-\u303f\uff01-\uff1f]|\([^\s()]{0,200}\)){1,2000}(?<![.,;:!?'_~]))/,
    /(?<lineBreak><br ?\/?>)/,
    /&(?<entity>amp|lt|gt|quot|apos|nbsp);/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** @type {Record<string, string>} */
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

/** @typedef {Map<string, string>} Definitions The targets of reference links, by their names in lower case. */

const DEFINITION = /^ {0,3}\[([^[\]\n]{1,100})\]:[ \t]*<?([^\s<>]+)/gm;

/**
 * Finds lines such as `[1]: https://example.com`. They are also shown, as a list of sources.
 * @param {string} text All of the Markdown.
 * @returns {Definitions}
 */
export function definitionsIn(text) {
  return new Map(Array.from(text.matchAll(DEFINITION), ([, name, target]) => [name.toLowerCase(), target]));
}

/**
 * @param {string} text
 * @param {Definitions} definitions
 */
export function parseInlines(text, definitions) {
  return new Parser(text, definitions).parse();
}

class Parser {
  /** @type {Tree[]} */
  trees = [];
  /** @type {Opener[]} */
  openers = [];
  at = 0;

  /**
   * @param {string} text
   * @param {Definitions} definitions
   */
  constructor(text, definitions) {
    this.text = text;
    this.definitions = definitions;
  }

  parse() {
    for (;;) {
      SPECIAL.lastIndex = this.at;
      const match = SPECIAL.exec(this.text);
      this.trees.push(this.text.slice(this.at, match?.index));
      if (!match) return joined(this.trees);
      this.at = match.index + match[0].length;
      const { escaped, ticks, run, bracket, close, target, angled, bare, lineBreak, entity } = match.groups ?? {};
      if (ticks) this.code(ticks);
      else if (run) this.emphasis(run);
      else if (bracket) this.open(bracket, 1);
      else if (close) this.closeBracket(match[0], target);
      else if (angled || bare) this.trees.push(link(angled ?? bare, [angled ?? bare]) ?? match[0]);
      else if (lineBreak) this.trees.push("\n");
      else this.trees.push(escaped ?? ENTITIES[entity] ?? match[0]);
    }
  }

  /** @param {string} ticks */
  code(ticks) {
    const closer = new RegExp(`(?<!\`)${ticks}(?!\`)`, "g");
    closer.lastIndex = this.at;
    const end = ticks.length <= 8 ? closer.exec(this.text)?.index : undefined;
    if (end === undefined) {
      this.trees.push(ticks);
      return;
    }
    this.trees.push(branch("code", [this.text.slice(this.at, end).replace(/^ (.+) $/, "$1")]));
    this.at = end + ticks.length;
  }

  /** @param {string} run */
  emphasis(run) {
    const mark = run[0];
    const before = this.text[this.at - run.length - 1] ?? " ";
    const after = this.text[this.at] ?? " ";
    // An underscore within a word is part of a name, and one star within a word is a product, as in 2*x*y.
    const needsEdge = mark === "_" || run === "*";
    const isMark = mark === "~" ? run.length === 2 : run.length <= 3;
    const canClose = isMark && /\S/.test(before) && !(needsEdge && /[\p{L}\d]/u.test(after));
    const canOpen = isMark && /\S/.test(after) && !(needsEdge && /[\p{L}\d]/u.test(before)) && !isPower(before, after);
    let length = run.length;
    while (canClose && length > 0) {
      const opener = this.openers.findLast((each) => each.mark === mark);
      if (!opener) break;
      const used = Math.min(length, opener.length, 2);
      const children = this.takeAfter(opener);
      opener.length -= used;
      length -= used;
      this.trees[opener.index] = mark.repeat(opener.length);
      if (opener.length > 0) this.openers.push(opener);
      this.trees.push(branch(mark === "~" ? "del" : used === 2 ? "strong" : "em", children));
    }
    if (canOpen && length > 0) this.open(mark, length);
    else this.trees.push(mark.repeat(length));
  }

  /**
   * @param {string} source
   * @param {string | undefined} written The target in parentheses.
   */
  closeBracket(source, written) {
    const opener = this.openers.findLast((each) => each.mark.endsWith("["));
    const reference = opener && written === undefined ? this.reference(opener) : undefined;
    const target = written ?? reference?.target;
    if (!opener || target === undefined || !link(target, [])) {
      this.openers = this.openers.filter((each) => each !== opener);
      this.trees.push(source);
      return;
    }
    this.at += reference?.length ?? 0;
    const label = this.takeAfter(opener).flatMap(withoutLinks);
    // A citation keeps its brackets, or [1][2] would read as 12.
    const own = reference?.length === 0 ? ["[", ...label, "]"] : label.length > 0 ? label : [target];
    this.trees[opener.index] = link(target, opener.mark === "![" ? ["Picture: ", ...own] : own) ?? source;
  }

  /**
   * The target of `[name]`, `[name][]` or `[text][name]`, whose first `]` has just been read, and the length of the rest.
   * @param {Opener} opener
   */
  reference(opener) {
    const rest = this.text.slice(this.at, this.at + MAX_NAME + 2);
    if (rest.startsWith(":")) return;
    const [suffix = "", name] = /^\[([^[\]]*)\]/.exec(rest) ?? [];
    const label = this.text.slice(opener.end, this.at - 1);
    const own = label.length <= MAX_NAME ? this.definitions.get(label.toLowerCase()) : undefined;
    if (own) return { target: own, length: name === "" ? suffix.length : 0 };
    return { target: name && this.definitions.get(name.toLowerCase()), length: suffix.length };
  }

  /**
   * @param {string} mark
   * @param {number} length
   */
  open(mark, length) {
    this.openers.push({ mark, length, index: this.trees.length, end: this.at });
    this.trees.push(mark.repeat(length));
    if (this.openers.length > MAX_OPENERS) this.openers.shift();
  }

  /**
   * Removes an opener and those after it, and returns what has come since.
   * @param {Opener} opener
   */
  takeAfter(opener) {
    this.openers.length = this.openers.indexOf(opener);
    return joined(this.trees.splice(opener.index + 1));
  }
}

/**
 * Whether stars between these characters are arithmetic, as in x**2.
 * @param {string} before
 * @param {string} after
 */
function isPower(before, after) {
  return /[\w)]/.test(before) && /\d/.test(after);
}

/**
 * Only a whole address on the web or of mail becomes a link, so none can run a script or call the server's routes by
 * a relative path.
 * @param {string} target
 * @param {Tree[]} children
 */
function link(target, children) {
  const href = /^(https?:\/\/|mailto:)/i.test(target) && URL.parse(target)?.href;
  return href ? branch("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" }) : undefined;
}

/**
 * @param {Tree} tree
 * @returns {Tree[]}
 */
function withoutLinks(tree) {
  if (typeof tree === "string") return [tree];
  const children = tree.children.flatMap(withoutLinks);
  return tree.tag === "a" ? children : [{ ...tree, children }];
}

/**
 * Makes one string of those that are side by side.
 * @param {Tree[]} trees
 */
function joined(trees) {
  /** @type {Tree[]} */
  const result = [];
  for (const tree of trees) {
    const last = result.at(-1);
    if (typeof tree === "string" && typeof last === "string") result[result.length - 1] = last + tree;
    else if (tree !== "") result.push(tree);
  }
  return result;
}
