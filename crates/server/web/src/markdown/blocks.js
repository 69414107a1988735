// Splits Markdown into blocks: those of CommonMark and GitHub's tables, but no HTML. Any start of a text parses.

/**
 * @typedef {{kind: "paragraph" | "math", text: string}
 *   | {kind: "heading", level: number, text: string}
 *   | {kind: "code", language: string, text: string}
 *   | {kind: "rule"}
 *   | {kind: "quote", blocks: Block[]}
 *   | {kind: "list", start: number | null, items: Block[][]}
 *   | {kind: "table", aligns: string[], rows: string[][]}} Block
 */
/** @typedef {[block: Block, next: number] | undefined} Found */
/** @typedef {(lines: string[], at: number, depth: number) => Found} Reader */

/** Deeper quotes and lists stay text, so that no reply can exhaust the stack. */
const MAX_DEPTH = 12;

// Models indent a fence as they like.
const FENCE = /^([ \t]*)(`{3,}(?=[^`]*$)|~{3,})[ \t]*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]+|$)/;
const UNDERLINE = /^ {0,3}(=+|-{2,})[ \t]*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}[ \t]*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)])(?: {1,4}(?! )|[ \t]|$)/;
/** It opens TeX, and does not close it. */
const MATH = /^[ \t]*(?:\$\$(?=\s*$|\s*\\)(?!.*\$\$)|\\\[(?!.*\\\])|\\begin\{)/;
/** Code, TeX and other characters, up to a bar. */
const CELL = /((?:`[^`]{1,200}`|\$(?![\s\d])[^$]{1,200}(?<!\s)\$|\\\(.{1,200}?\\\)|\\\||[^|])*)\|/g;

/** @type {Reader[]} */
const READERS = [fencedCode, math, indentedCode, heading, rule, quote, list, table];

/** @param {string} text */
export function parseBlocks(text) {
  return blocksOf(text.split(/\r\n?|\n/), 0);
}

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {Block[]}
 */
function blocksOf(lines, depth) {
  if (depth > MAX_DEPTH) return [{ kind: "paragraph", text: lines.join("\n") }];
  const blocks = [];
  let at = 0;
  while (at < lines.length) {
    if (isBlank(lines[at])) {
      at++;
      continue;
    }
    /** @type {Found} */
    let found;
    for (const read of READERS) found ??= read(lines, at, depth);
    const [block, next] = found ?? paragraph(lines, at);
    blocks.push(block);
    at = next;
  }
  return blocks;
}

/** @type {Reader} */
function indentedCode(lines, at) {
  if (indentOf(lines[at]) < 4) return;
  const end = findFrom(lines, at, (line) => !isBlank(line) && indentOf(line) < 4);
  const code = lines.slice(at, end).map((line) => outdent(line, 4));
  return [{ kind: "code", language: "", text: code.join("\n").trimEnd() }, end];
}

/** @type {Reader} */
function fencedCode(lines, at) {
  const [, indent, fence, language] = FENCE.exec(lines[at]) ?? [];
  if (!fence) return;
  const end = closingFence(lines[at], lines, at + 1);
  const code = outdentCode(lines.slice(at + 1, end), indentOf(indent));
  return [{ kind: "code", language, text: code.join("\n") }, end + 1];
}

/**
 * The first line from `at` on that closes a fence, or else the count of lines. When models show Markdown as code, they
 * nest fences of one length.
 * @param {string} opening
 * @param {string[]} lines
 * @param {number} at
 */
function closingFence(opening, lines, at) {
  const [, indent = "", fence = "", language = ""] = FENCE.exec(opening) ?? [];
  const mayNest = /^(md|markdown)$/i.test(language);
  let open = 1;
  return findFrom(lines, at, (line) => {
    const [, , marks, inner] = FENCE.exec(line) ?? [];
    if (!marks?.startsWith(fence) || indentOf(line) > indentOf(indent) + 3) return false;
    if (!inner) open--;
    else if (mayNest) open++;
    return open === 0;
  });
}

/** @type {Reader} */
function math(lines, at) {
  if (!MATH.test(lines[at])) return;
  const environment = /^\s*\\begin(\{[^}]*\})/.exec(lines[at])?.[1];
  const closes = (/** @type {string} */ line) =>
    environment ? line.includes(`\\end${environment}`) : /\$\$|\\\]/.test(line);
  const last = findFrom(lines, at, (line, index) => isBlank(line) || (closes(line) && (index > at || !!environment)));
  return [
    {
      kind: "math",
      text: lines
        .slice(at, last + 1)
        .join("\n")
        .trimEnd(),
    },
    last + 1,
  ];
}

/** @type {Reader} */
function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  if (!match) return;
  const text = lines[at].slice(match[0].length).trim();
  return [{ kind: "heading", level: match[1].length, text: text.replace(/ #+$/, "") }, at + 1];
}

/** @type {Reader} */
function rule(lines, at) {
  return RULE.test(lines[at]) ? [{ kind: "rule" }, at + 1] : undefined;
}

/** @type {Reader} */
function quote(lines, at, depth) {
  const end = findFrom(lines, at, (line) => !QUOTE.test(line));
  if (end === at) return;
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [{ kind: "quote", blocks: blocksOf(inside, depth + 1) }, end];
}

/** @type {Reader} */
function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return;
  const items = [];
  let next = at;
  while (next < lines.length && !RULE.test(lines[next])) {
    const marker = ITEM.exec(lines[next]);
    if (!marker || Boolean(marker[2]) !== Boolean(first[2])) break;
    const inside = itemLines(lines, next, marker);
    items.push(blocksOf(inside, depth + 1));
    next += inside.length;
  }
  return [{ kind: "list", start: first[2] ? Number(first[2]) : null, items }, next];
}

/**
 * The lines of one item, without their indent. Models often indent less than CommonMark asks, so two columns are
 * enough, and code that is open needs none.
 * @param {string[]} lines
 * @param {number} at
 * @param {RegExpExecArray} marker
 */
function itemLines(lines, at, marker) {
  const markerWidth = marker[0].length;
  const inside = [lines[at].slice(markerWidth)];
  // The least indent so far. All lines lose that much, so that they keep their depth among each other.
  let width = FENCE.test(inside[0]) ? markerWidth : Infinity;
  let source = " ".repeat(markerWidth) + inside[0];
  for (;;) {
    if (FENCE.test(source)) {
      const start = at + inside.length;
      const end = closingFence(source, lines, start);
      for (const line of outdentCode(lines.slice(start, end), width)) inside.push(line);
      if (end < lines.length) inside.push(outdent(lines[end], width));
    }
    const index = at + inside.length;
    if (index === lines.length) return inside;
    source = lines[index];
    if (!isBlank(source)) {
      const isIndented = indentOf(source) >= marker[1].length + 2;
      const followsBlank = isBlank(lines[index - 1]);
      const startsBlock = interrupts(lines, index) || ITEM.test(source.trimStart());
      if (!isIndented && (startsBlock || followsBlank)) return inside;
      const isIndentedCode = followsBlank && !startsBlock && indentOf(source) >= markerWidth + 4;
      if (isIndented) width = Math.min(width, isIndentedCode ? markerWidth : indentOf(source));
    }
    inside.push(outdent(source, width));
  }
}

/** @type {Reader} */
function table(lines, at) {
  const aligns = alignsAt(lines, at);
  if (!aligns) return;
  const end = findFrom(lines, at + 2, (line) => !line.includes("|"));
  const rows = [lines[at], ...lines.slice(at + 2, end)].map((line) => {
    const cells = cellsOf(line, aligns.length);
    // Text beyond the last column joins it, where GitHub would drop it.
    return aligns.map((_, column) =>
      column < aligns.length - 1 ? (cells[column] ?? "") : cells.slice(column).join(" | "),
    );
  });
  return [{ kind: "table", aligns, rows }, end];
}

/**
 * The alignment of each column, if a table starts here.
 * @param {string[]} lines
 * @param {number} at
 */
function alignsAt(lines, at) {
  if (!lines[at].includes("|") || !/^[ |:-]+$/.test(lines[at + 1] ?? "")) return;
  const cells = cellsOf(lines[at + 1], Infinity);
  if (cells.length !== cellsOf(lines[at], cells.length).length || !cells.every((cell) => /^:?-+:?$/.test(cell))) return;
  return cells.map((cell) => (!cell.endsWith(":") ? "start" : cell.startsWith(":") ? "center" : "end"));
}

/**
 * Models do not escape a bar in code or TeX, so those stay whole in a row that would have too many cells.
 * @param {string} line
 * @param {number} columns
 */
function cellsOf(line, columns) {
  const inside = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  const cells = inside.split(/(?<!\\)\|/);
  const fitting = cells.length > columns ? Array.from(`${inside}|`.matchAll(CELL), (match) => match[1]) : cells;
  return fitting.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/**
 * @param {string[]} lines
 * @param {number} at
 * @returns {[Block, number]}
 */
function paragraph(lines, at) {
  const isOver = (/** @type {string} */ line, /** @type {number} */ index) =>
    isBlank(line) || UNDERLINE.test(line) || interrupts(lines, index);
  const end = findFrom(lines, at + 1, isOver);
  // Later lines keep their indent, since small models write code with no fence.
  const own = lines.slice(at, end).map((line, index) => (index === 0 ? line.trim() : line.trimEnd()));
  const underline = UNDERLINE.exec(lines[end] ?? "")?.[1];
  if (underline) return [{ kind: "heading", level: underline[0] === "=" ? 1 : 2, text: own.join("\n") }, end + 1];
  return [{ kind: "paragraph", text: own.join("\n") }, end];
}

/**
 * Whether a line starts a block even with no blank line before it.
 * @param {string[]} lines
 * @param {number} at
 */
function interrupts(lines, at) {
  const startsBlock = [FENCE, HEADING, RULE, QUOTE, ITEM, MATH].some((pattern) => pattern.test(lines[at]));
  return startsBlock || alignsAt(lines, at) !== undefined;
}

/**
 * The first line from `at` on that passes the test, or else the count of lines.
 * @param {string[]} lines
 * @param {number} at
 * @param {(line: string, index: number) => boolean} test
 */
function findFrom(lines, at, test) {
  let index = at;
  while (index < lines.length && !test(lines[index], index)) index++;
  return index;
}

/** @param {string} line */
function isBlank(line) {
  return !/\S/.test(line);
}

/** @param {string} line */
function indentOf(line) {
  return (/^[ \t]*/.exec(line)?.[0] ?? "").replaceAll("\t", "    ").length;
}

/**
 * @param {string} line
 * @param {number} columns
 */
function outdent(line, columns) {
  let at = 0;
  for (let removed = 0; removed < columns && /[ \t]/.test(line[at] ?? ""); at++) removed += line[at] === "\t" ? 4 : 1;
  return line.slice(at);
}

/**
 * All lines lose the same indent, also if a model has indented them less than their fence.
 * @param {string[]} lines
 * @param {number} most
 */
function outdentCode(lines, most) {
  const columns = lines.reduce((least, line) => (isBlank(line) ? least : Math.min(least, indentOf(line))), most);
  return lines.map((line) => outdent(line, columns));
}
