// Requests to the server that the page came from. A failure becomes a message that says what to do.

import { recall, remember } from "../ui/preferences.js";

/** @typedef {{method: string, path: string, body?: Record<string, any>, form?: Record<string, string | Blob>}} Call */

export const GONE =
  "The server does not answer. Check that tokmill serve is still running, and that this device can reach it.";
export const ASLEEP = "The engine is asleep. Send it POST /wake_up, or wait for the trainer that shares its device.";
export const NEEDS_KEY = "This server needs an API key.";

export class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if the server was not reached.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let key = recall("key", "sessionStorage") || recall("key");

export function hasKey() {
  return key !== "";
}

/**
 * @param {string} value
 * @param {boolean} isKept Beyond this tab.
 */
export function setKey(value, isKept) {
  key = value.trim();
  remember("key", key, "sessionStorage");
  remember("key", isKept ? key : "");
}

/**
 * A route's address, under the prefix that the page has.
 * @param {string} path
 */
export function addressOf(path) {
  return `${location.origin}${location.pathname}${path.slice(1)}`;
}

/**
 * @param {Call} call
 * @param {AbortSignal} [signal]
 */
export async function send({ method, path, body, form }, signal) {
  const headers = new Headers(body && { "content-type": "application/json" });
  // A header is bytes. `Authorization` is left to a proxy that has a password of its own.
  if (key) headers.set("x-api-key", String.fromCharCode(...new TextEncoder().encode(key)));
  const parts = new FormData();
  for (const [name, value] of Object.entries(form ?? {})) parts.set(name, value);
  const sent = form ? parts : JSON.stringify(body);
  const response = await fetch(addressOf(path), { method, headers, body: sent, signal }).catch(() => {
    throw new ServerError(GONE, 0);
  });
  if (!response.ok) throw await refusalOf(response);
  return response;
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 */
export function get(path, signal) {
  return send({ method: "GET", path }, signal);
}

/** @param {Response} response */
async function refusalOf(response) {
  const { status } = response;
  const said = (await response.json().catch(() => null))?.error?.message;
  if (status === 401) return new ServerError(`${NEEDS_KEY} Enter it at the top of the page.`, status);
  if (typeof said !== "string") {
    const isGone = [502, 503, 504].includes(status);
    const message = `A proxy answered ${status} in place of the server. Check its rules for ${response.url}.`;
    return isGone ? new ServerError(GONE, 0) : new ServerError(message, status);
  }
  if (status === 503) return new ServerError(said.includes("asleep") ? ASLEEP : `Try again shortly: ${said}`, status);
  const advice = said.includes("maximum context length")
    ? " Edit the message to shorten it, or start a new conversation."
    : "";
  return new ServerError(`The server refused the request: ${said.replace(/\.$/, "")}.${advice}`, status);
}

/**
 * A response's bytes, as they come.
 * @param {Response} response
 * @returns {AsyncGenerator<Uint8Array<ArrayBuffer>>}
 */
export async function* bytesOf(response) {
  const reader = /** @type {ReadableStream<Uint8Array<ArrayBuffer>>} */ (response.body).getReader();
  for (;;) {
    const { value } = await reader.read().catch(() => {
      throw brokenOff();
    });
    if (!value) return;
    yield value;
  }
}

/**
 * The server-sent events of a response, in the batches in which they arrive.
 * @param {Response} response
 * @returns {AsyncGenerator<any[]>}
 */
export async function* eventsOf(response) {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const bytes of bytesOf(response)) {
    const lines = (rest + decoder.decode(bytes, { stream: true })).split("\n");
    rest = lines.pop() ?? "";
    const data = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
    yield data.filter((text) => text !== "[DONE]").map((text) => JSON.parse(text));
    if (data.includes("[DONE]")) return;
  }
  throw brokenOff();
}

function brokenOff() {
  return new ServerError("The connection broke before the reply ended. Check that the server is running.", 0);
}
