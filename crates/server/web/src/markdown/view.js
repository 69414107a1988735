// Shows Markdown, also while it grows.

import { copy } from "../ui/clipboard.js";
import { h } from "../ui/dom.js";
import { parseBlocks } from "./blocks.js";
import { highlight } from "./highlight.js";
import { definitionsIn, parseInlines } from "./inlines.js";
import { branch, patch } from "./tree.js";

/** @typedef {import("./blocks.js").Block} Block */
/** @typedef {import("./tree.js").Tree} Tree */

/** A reply's headings rank below the page's own. */
const HEADINGS = /** @type {const} */ (["h3", "h4", "h5", "h6", "h6", "h6"]);

export class Markdown {
  element = h("div", { class: "markdown", onclick: (event) => this.#copyCode(event) });
  /** All of the code that `showCode` has shortened. */
  #whole = "";
  /** @type {Tree[]} */
  #shown = [];
  /**
   * The contents of the blocks that are shown, by their source. Only a block that has changed is parsed again.
   * @type {Map<string, Tree[]>}
   */
  #parsed = new Map();
  /** @type {Map<string, Tree[]>} */
  #parsedBefore = new Map();
  /** @type {import("./inlines.js").Definitions} */
  #definitions = new Map();

  /** @param {string} text */
  show(text) {
    this.#whole = "";
    const definitions = definitionsIn(text);
    // A definition changes the blocks that refer to it.
    if (String([...definitions]) !== String([...this.#definitions])) this.#parsed.clear();
    this.#definitions = definitions;
    this.#draw(parseBlocks(text));
  }

  /**
   * @param {string} text
   * @param {string} language
   * @param {string} [whole] What is copied, if `text` leaves some of it out.
   */
  showCode(text, language, whole = text) {
    this.#whole = whole;
    this.#draw([{ kind: "code", language, text }]);
  }

  /** @param {MouseEvent} event */
  #copyCode({ target }) {
    if (!(target instanceof HTMLButtonElement)) return;
    copy(this.#whole || (target.closest("figure")?.querySelector("pre")?.textContent ?? ""));
  }

  /** @param {Block[]} blocks */
  #draw(blocks) {
    this.#parsedBefore = this.#parsed;
    this.#parsed = new Map();
    const trees = this.#trees(blocks);
    patch(this.element, this.#shown, trees);
    this.#shown = trees;
  }

  /**
   * @param {Block[]} blocks
   * @returns {Tree[]}
   */
  #trees(blocks) {
    return blocks.map((block) => this.#tree(block));
  }

  /**
   * @param {Block} block
   * @returns {Tree}
   */
  #tree(block) {
    switch (block.kind) {
      case "paragraph":
        return branch("p", this.#inlines(block.text), { dir: "auto" });
      case "heading":
        return branch(HEADINGS[block.level - 1], this.#inlines(block.text), { dir: "auto" });
      case "math":
        return branch("p", [block.text], { class: "math" });
      case "rule":
        return branch("hr", []);
      case "quote":
        return branch("blockquote", this.#trees(block.blocks));
      case "list": {
        const items = block.items.map((item) => branch("li", this.#trees(withCheckbox(item))));
        return block.start === null ? branch("ul", items) : branch("ol", items, { start: String(block.start) });
      }
      case "table": {
        const row = (/** @type {string[]} */ cells, /** @type {"th" | "td"} */ tag) =>
          cells.map((text, column) => branch(tag, this.#inlines(text), { class: block.aligns[column] }));
        const rows = block.rows.map((cells, index) => branch("tr", row(cells, index === 0 ? "th" : "td")));
        const table = branch("table", [branch("thead", rows.slice(0, 1)), branch("tbody", rows.slice(1))]);
        return branch("div", [table], { class: "table" });
      }
      case "code": {
        const lines = this.#once(block.text, `code ${block.language}`, () => highlight(block.text, block.language));
        const caption = [branch("span", [block.language]), branch("button", ["Copy"], { type: "button" })];
        return branch("figure", [branch("figcaption", caption), branch("pre", [branch("code", lines)])]);
      }
    }
  }

  /** @param {string} text */
  #inlines(text) {
    return this.#once(text, "text", () => parseInlines(text, this.#definitions));
  }

  /**
   * @param {string} text
   * @param {string} kind
   * @param {() => Tree[]} parse
   */
  #once(text, kind, parse) {
    const key = `${kind}\n${text}`;
    const trees = this.#parsedBefore.get(key) ?? parse();
    this.#parsed.set(key, trees);
    return trees;
  }
}

/**
 * @param {Block[]} item
 * @returns {Block[]}
 */
function withCheckbox(item) {
  const [first, ...rest] = item;
  if (first?.kind !== "paragraph") return item;
  return [{ ...first, text: first.text.replace(/^\[ \] /, "☐ ").replace(/^\[x\] /i, "☑ ") }, ...rest];
}
