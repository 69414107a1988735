// The Markdown within a block: emphasis, code and links. HTML stays text, and a picture becomes a link to it.

import { branch } from "./tree.js";

/** @typedef {import("./tree.js").Tree} Tree */
/** @typedef {{mark: string, length: number, index: number}} Opener `index` is that of its text among the trees. */

/** The oldest of more unclosed marks stay text. It bounds both the depth of the result and the search for an opener. */
const MAX_OPENERS = 24;

const SPECIAL = new RegExp(
  [
    // TeX is shown as it was written, so its marks are not emphasis.
    /(?<tex>\\\([^\n]{1,300}?\\\)|\$\$[^$]{1,500}\$\$|\$(?![\s\d])[^$`\n]{1,300}(?<!\s)\$(?!\w))/,
    /\\(?<escaped>[!-/:-@[-`{-~\n])/,
    /(?<ticks>`+)/,
    /(?<run>\*+|_+|~+)/,
    /(?<bracket>!?\[)/,
    /(?<close>\])(?:\( ?<?(?<target>(?:[^\s()<>]|\([^\s()]{0,200}\)){0,2000})>?(?: "[^"\n]{0,300}")? ?\))?/,
    /<(?<angled>(?:https?|mailto):[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()[\]`*"]|\([^\s()]{0,200}\)){1,2000}(?<![.,;:!?'_~]))/,
    /(?<lineBreak><br ?\/?>)/,
    /&(?<entity>amp|lt|gt|quot|apos|nbsp);/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** @type {Record<string, string>} */
const ENTITIES = { amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\u00a0" };

/** @param {string} text */
export function parseInlines(text) {
  return new Parser(text).parse();
}

class Parser {
  /** @type {Tree[]} */
  trees = [];
  /** @type {Opener[]} */
  openers = [];
  at = 0;

  /** @param {string} text */
  constructor(text) {
    this.text = text;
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
   * @param {string | undefined} target
   */
  closeBracket(source, target) {
    const opener = this.openers.findLast((each) => each.mark.endsWith("["));
    if (!opener || target === undefined || !link(target, [])) {
      this.openers = this.openers.filter((each) => each !== opener);
      this.trees.push(source);
      return;
    }
    const label = this.takeAfter(opener).flatMap(withoutLinks);
    const shown = opener.mark === "![" ? ["Picture: ", ...label] : label;
    this.trees[opener.index] = link(target, label.length > 0 ? shown : [...shown, target]) ?? source;
  }

  /**
   * @param {string} mark
   * @param {number} length
   */
  open(mark, length) {
    this.openers.push({ mark, length, index: this.trees.length });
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
