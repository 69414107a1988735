// The request that a reply answers.

import { STREAMED } from "../server/completion.js";
import { CHAT, PAINT } from "../server/status.js";
import { chatFields, pictureFields } from "../settings/fields.js";

/** @typedef {Omit<import("./conversation.js").Message, "id" | "parent" | "created">} Turn */
/** @typedef {import("../settings/fields.js").Settings} Settings */
/** @typedef {import("../server/client.js").Call} Call */

/**
 * It throws if a setting is bad.
 * @param {Turn[]} turns The messages before the reply.
 * @param {Settings} settings
 * @returns {Call}
 */
export function requestFor(turns, settings) {
  const last = turns.at(-1);
  if (last?.isForPicture) {
    return { method: "POST", path: PAINT, body: { prompt: last.content, ...pictureFields(settings) } };
  }
  const system = settings.system?.trim() ? [{ role: "system", content: settings.system }] : [];
  const messages = [...system, ...joinUserTurns(turns.filter(isForModel)).map(asSent)];
  const { model, ...fields } = chatFields(settings);
  return { method: "POST", path: CHAT, body: { model, messages, ...fields, ...STREAMED } };
}

/** @param {Turn} turn */
function isForModel(turn) {
  return !turn.isForPicture && (turn.role !== "assistant" || turn.content !== "" || wholeCalls(turn).length > 0);
}

/**
 * A reply that failed or was stopped before its text leaves two user messages in a row, which some chat templates
 * refuse.
 * @param {Turn[]} turns
 */
function joinUserTurns(turns) {
  /** @type {Turn[]} */
  const joined = [];
  for (const turn of turns) {
    const last = joined.at(-1);
    if (last?.role === "user" && turn.role === "user") {
      const pictures = [...(last.pictures ?? []), ...(turn.pictures ?? [])];
      joined[joined.length - 1] = { role: "user", content: `${last.content}\n\n${turn.content}`, pictures };
    } else {
      joined.push(turn);
    }
  }
  return joined;
}

/**
 * A call that was cut off cannot be answered, or sent back.
 * @param {Turn} turn
 */
export function wholeCalls({ finish, calls = [] }) {
  return finish === "tool_calls" || finish === "stop" ? calls : [];
}

/** @param {Turn} turn */
function asSent(turn) {
  const { role, content, pictures = [], reasoning, callId } = turn;
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const calls = wholeCalls(turn).map(({ id, ...called }) => ({ id, type: "function", function: called }));
  return {
    role,
    content: parts.length > 0 ? [...parts, { type: "text", text: content }] : content,
    reasoning,
    tool_calls: calls.length > 0 ? calls : undefined,
    tool_call_id: callId,
  };
}
