// A request as a shell command or a Python program. Neither holds the key, and no text in them can become code.

import { addressOf, hasKey } from "./client.js";
import { CHAT } from "./status.js";

/** @typedef {import("./client.js").Call} Call */

const KEY_VARIABLE = "TOKMILL_API_KEY";

/** The fields that the `openai` package has an argument for. */
const OPENAI_FIELDS = new Set(
  `model messages temperature top_p presence_penalty frequency_penalty max_tokens seed stop reasoning_effort
   response_format tools tool_choice logprobs top_logprobs stream stream_options`.split(/\s+/),
);

/**
 * In a form, a value that starts with `@` names a file.
 * @param {Call} call
 */
export function asCurl({ method, path, body, form }) {
  const isImplied = method === (body || form ? "POST" : "GET");
  const lines = [`curl ${isImplied ? "" : `-X ${method} `}${body?.stream ? "-N " : ""}${shellWord(addressOf(path))}`];
  if (hasKey()) lines.push(`-H "Authorization: Bearer $${KEY_VARIABLE}"`);
  for (const [name, value] of Object.entries(form ?? {})) lines.push(`-F ${shellWord(`${name}=${value}`)}`);
  if (isSound(path)) lines.push("-o speech.wav");
  // A picture would be too long for an argument. No line of JSON can be the bare word that ends the text.
  if (body) lines.push("-H 'Content-Type: application/json'", `--data-binary @- <<'JSON'\n${json(body)}\nJSON`);
  return `${lines.join(" \\\n  ")}\n`;
}

/** @param {Call} call */
export function asPython(call) {
  const imports = hasKey() ? ["import os", ""] : [];
  const key = `os.environ["${KEY_VARIABLE}"]`;
  const lines = call.path === CHAT ? withOpenai(call.body ?? {}, key) : withRequests(call, key);
  return [...imports, ...lines, ""].join("\n");
}

/**
 * @param {Record<string, any>} body
 * @param {string} key
 */
function withOpenai(body, key) {
  const known = Object.entries(body).filter(([name]) => OPENAI_FIELDS.has(name));
  const others = Object.entries(body).filter(([name]) => !OPENAI_FIELDS.has(name));
  if (others.length > 0) known.push(["extra_body", Object.fromEntries(others)]);
  const shown = body.tools || body.logprobs ? "print(chunk.choices[0])" : 'print(text or "", end="", flush=True)';
  const streamed = [
    "for chunk in reply:",
    "    if chunk.choices:",
    ...(body.tools || body.logprobs ? [] : ["        text = chunk.choices[0].delta.content"]),
    `        ${shown}`,
  ];
  return [
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${json(addressOf("/v1"))}, api_key=${hasKey() ? key : '"unused"'})`,
    "reply = client.chat.completions.create(",
    ...known.map(([name, value]) => `    ${name}=${python(value, "    ")},`),
    ")",
    ...(body.stream ? streamed : ["print(reply.choices[0].message.content)"]),
  ];
}

/**
 * @param {Call} call
 * @param {string} key
 */
function withRequests({ method, path, body, form }, key) {
  const options = [json(addressOf(path))];
  if (hasKey()) options.push(`headers={"Authorization": "Bearer " + ${key}}`);
  if (body) options.push(`json=${python(body, "    ")}`);
  if (form) options.push(`files={"file": open(${json(String(form.file).slice(1))}, "rb")}`);
  return [
    "import requests",
    "",
    `reply = requests.${method.toLowerCase()}(`,
    ...options.map((option) => `    ${option},`),
    ")",
    "reply.raise_for_status()",
    isSound(path) ? 'open("speech.wav", "wb").write(reply.content)' : "print(reply.text)",
  ];
}

/** @param {string} path */
function isSound(path) {
  return path.endsWith("/speech");
}

/** @param {string} text */
function shellWord(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

/**
 * Characters that a terminal would obey, or that would hide or reorder the code, are written as escapes.
 * @param {unknown} value
 */
function json(value) {
  const escaped = (/** @type {string} */ it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, 2).replace(/[\u007f-\u009f\u200e\u200f\u2028-\u202e\u2066-\u2069]/g, escaped);
}

/**
 * A literal. Strings and numbers are spelled as in JSON.
 * @param {unknown} value
 * @param {string} indent
 * @returns {string}
 */
function python(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value);
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const entries = Object.entries(value).filter(([, entry]) => entry !== undefined);
  const items = entries.map(([name, entry]) => (open === "[" ? "" : `${json(name)}: `) + python(entry, inner));
  const line = items.join(", ");
  if (line.length <= 72 && !line.includes("\n")) return open + line + close;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
