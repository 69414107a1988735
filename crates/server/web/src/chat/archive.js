// The file that conversations are exported to and imported from.

import { FIELDS } from "../settings/fields.js";
import { download } from "../ui/files.js";
import { counted, messageOf } from "../ui/format.js";
import { newId } from "./conversation.js";
import { storageProblem } from "./library.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./conversation.js").Message} Message */
/** @typedef {import("./conversation.js").Header & {messages: Message[]}} Entry */
/** @typedef {import("./library.js").Library} Library */
/** @typedef {(value: any, place: string) => any} Check It returns the parts of a value that it knows, or throws. */

const FORMAT = "tokmill-conversations";
const VERSION = 1;

/**
 * @param {Library} library
 * @param {Conversation[]} chosen
 */
export async function exportConversations(library, chosen) {
  await Promise.all(chosen.map((conversation) => library.load(conversation)));
  const conversations = chosen.map((conversation) => ({ ...conversation.header, messages: conversation.all() }));
  const text = JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 2);
  const name = `tokmill-${new Date().toISOString().slice(0, 10)}.json`;
  download(name, new Blob([text, "\n"], { type: "application/json" }));
}

/**
 * Adds all that the files hold, or nothing, and says what it did. It never replaces a message.
 * @param {Library} library
 * @param {File[]} files
 */
export async function importConversations(library, files) {
  const entries = (await Promise.all(files.map(entriesIn))).flat();
  /** @type {import("./database.js").Change[]} */
  const changes = [];
  for (const { messages, ...header } of entries) {
    const known = library.conversations.get(header.id);
    const own = known ? (await library.load(known)).messages : new Map();
    const isSame = (/** @type {Message} */ message) =>
      JSON.stringify(message) === JSON.stringify(MESSAGE(own.get(message.id), ""));
    const differs = messages.some((message) => own.has(message.id) && !isSame(message));
    if (differs || changes.some((change) => change.header.id === header.id)) {
      const copy = { ...header, id: newId(), title: `${header.title} (imported)` };
      changes.push({ header: copy, fields: copy, messages });
      continue;
    }
    const added = messages.filter((message) => !own.has(message.id));
    if (added.length > 0) changes.push({ header, fields: known ? { leaf: header.leaf } : header, messages: added });
  }
  await library.add(changes).catch((error) => {
    throw new Error(`Nothing was imported. ${storageProblem(error)}`);
  });
  const skipped = entries.length - changes.length;
  return `Imported ${counted(changes.length, "conversation")}${skipped > 0 ? `; ${skipped} already here` : ""}`;
}

/**
 * @param {File} file
 * @returns {Promise<Entry[]>}
 */
async function entriesIn(file) {
  try {
    const archive = parse(await file.arrayBuffer());
    if (archive?.format !== FORMAT) throw new Error("it is not a file that this page exported");
    if (NUMBER(archive.version, "version") > VERSION) {
      throw new Error(`it has version ${archive.version} of the format; upgrade tokmill to read it`);
    }
    return list(ENTRY)(archive.conversations, "conversations").map(checkTree);
  } catch (error) {
    throw new Error(`Nothing was imported. ${file.name}: ${messageOf(error)}.`);
  }
}

/** @param {ArrayBuffer} bytes */
function parse(bytes) {
  try {
    return JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch (error) {
    if (error instanceof SyntaxError) throw new Error(`it is not JSON in UTF-8 (${error.message})`);
    throw new Error("it is not UTF-8 text; save it as UTF-8, not UTF-16 or another encoding");
  }
}

/**
 * @param {Entry} entry
 * @param {number} index
 */
function checkTree(entry, index) {
  const created = new Map(entry.messages.map((message) => [message.id, message.created]));
  const place = `conversations[${index}]`;
  if (created.size < entry.messages.length) throw new Error(`${place} has two messages with one id`);
  if (!created.has(entry.leaf ?? "")) throw new Error(`${place}.leaf names no message`);
  const stray = entry.messages.findIndex((it) => it.parent && !(Number(created.get(it.parent)) < it.created));
  if (stray >= 0) throw new Error(`${place}.messages[${stray}].parent names no earlier message`);
  return entry;
}

/**
 * @param {string} expected
 * @param {(value: any) => boolean} test
 * @returns {Check}
 */
function kind(expected, test) {
  return (value, place) => {
    if (!test(value)) throw new Error(`${place} must be ${expected}`);
    return value;
  };
}

/** @type {(expected: string, pattern: RegExp) => Check} */
const matching = (expected, pattern) => kind(expected, (value) => typeof value === "string" && pattern.test(value));

/** @type {(check: Check) => Check} */
const optional = (check) => (value, place) => (value === undefined ? value : check(value, place));

/** @type {(check: Check) => Check} */
const list = (check) => (value, place) =>
  Array.from(kind("a list", Array.isArray)(value, place), (item, index) => check(item, `${place}[${index}]`));

/** @type {(checks: Record<string, Check>) => Check} */
const record = (checks) => (value, place) => {
  kind("an object", (it) => it?.constructor === Object)(value, place);
  const members = Object.entries(checks).map(([name, check]) => [name, check(value[name], `${place}.${name}`)]);
  return Object.fromEntries(members.filter(([, member]) => member !== undefined));
};

const TEXT = matching("a string", /^/);
const NUMBER = kind("a number", Number.isFinite);
const ID = matching("an id of letters and digits", /^[\w-]{1,64}$/);
const SETTINGS = record(Object.fromEntries(Object.keys(FIELDS).map((name) => [name, optional(TEXT)])));
const STATS = { promptTokens: NUMBER, cachedTokens: NUMBER, tokens: NUMBER, firstToken: NUMBER, speed: NUMBER };
const MESSAGE = record({
  id: ID,
  parent: (value, place) => (value === null ? null : ID(value, place)),
  created: NUMBER,
  role: matching("user, assistant or tool", /^(user|assistant|tool)$/),
  content: TEXT,
  pictures: optional(list(matching("a picture in a data URL", /^data:image\/(png|jpeg|webp);base64,/))),
  isForPicture: optional(kind("true or false", (value) => typeof value === "boolean")),
  callId: optional(TEXT),
  reasoning: optional(TEXT),
  calls: optional(list(record({ id: TEXT, name: TEXT, arguments: TEXT }))),
  settings: optional(SETTINGS),
  stats: optional(record(STATS)),
  finish: optional(TEXT),
  error: optional(TEXT),
});
const ENTRY = record({ id: ID, title: TEXT, updated: NUMBER, leaf: ID, settings: SETTINGS, messages: list(MESSAGE) });
