// What the page knows of the server, kept current.

import { messageOf } from "../ui/format.js";
import { get, ServerError } from "./client.js";

/**
 * @typedef {object} TextModel
 * @property {string} model
 * @property {string} device
 * @property {"running" | "paused" | "asleep"} state
 * @property {number} max_model_len
 * @property {number} max_num_seqs
 * @property {number} max_num_batched_tokens
 * @property {number} kv_tokens
 * @property {number | null} max_logprobs
 * @property {boolean} takes_pictures
 * @property {string[]} sparse_policies
 */
/** @typedef {{version: string, models: {names: string[], route: string}[], text: TextModel | null}} Info */
/** @typedef {"connecting" | "running" | "paused" | "asleep" | "locked" | "gone" | "refusing"} State */

export const CHAT = "/v1/chat/completions";
export const TRANSCRIBE = "/v1/audio/transcriptions";
export const SPEAK = "/v1/audio/speech";
export const PAINT = "/v1/images/generations";

const CHECK_MS = 2000;
const TIMEOUT_MS = 10_000;

/** @type {{state: State, info: Info | null, refusal: string}} */
export const server = { state: "connecting", info: null, refusal: "" };

/** @type {(() => void)[]} */
const listeners = [];
let checks = 0;

/** @param {() => void} listener It is called now, and after each change. */
export function onServerChange(listener) {
  listeners.push(listener);
  listener();
}

/**
 * The names that a route takes, the default first. None, if it is not served.
 * @param {string} route
 */
export function namesAt(route) {
  return server.info?.models.filter((model) => model.route === route).flatMap((model) => model.names) ?? [];
}

/** @param {string} route */
export function serves(route) {
  return namesAt(route).length > 0;
}

export async function checkServer() {
  const check = ++checks;
  const found = await look();
  // A later check may have had another key.
  if (check !== checks || JSON.stringify(found) === JSON.stringify(server)) return;
  Object.assign(server, found);
  for (const listener of listeners) listener();
}

/**
 * `/info`, with each name in `/v1/models` that no other route takes, such as an adapter's, as a name for chat.
 * @returns {Promise<Info>}
 */
async function readInfo() {
  const read = async (/** @type {string} */ path) => (await get(path, AbortSignal.timeout(TIMEOUT_MS))).json();
  /** @type {Info} */
  const info = await read("/info");
  /** @type {{data: {id: string}[]}} */
  const { data } = await read("/v1/models");
  const known = info.models.flatMap((model) => model.names);
  const others = data.map((card) => card.id).filter((name) => !known.includes(name));
  info.models.find((model) => model.route === CHAT)?.names.push(...others);
  return info;
}

/** @returns {Promise<typeof server>} */
async function look() {
  try {
    const info = await readInfo();
    return { state: info.text?.state ?? "running", info, refusal: "" };
  } catch (error) {
    const status = error instanceof ServerError ? error.status : 0;
    const state = status === 0 ? "gone" : status === 401 ? "locked" : "refusing";
    return { state, info: server.info, refusal: messageOf(error) };
  }
}

export async function watchServer() {
  // Each request without the key would be a line in the server's log.
  if (server.state === "connecting" || (!document.hidden && server.state !== "locked")) await checkServer();
  setTimeout(watchServer, CHECK_MS);
}
