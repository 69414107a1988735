// Asks the server for the next reply of a conversation, and stores it as it comes.

import { send } from "../server/client.js";
import { streamCompletion } from "../server/completion.js";
import { CHAT, checkServer, namesAt, PAINT } from "../server/status.js";
import { seeded } from "../settings/fields.js";
import { messageOf } from "../ui/format.js";
import { announce } from "../ui/notices.js";
import { requestFor } from "./requests.js";
import { speaker } from "./speaker.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./conversation.js").Message} Message */

/** The most of a reply that a crash of the browser can lose. */
const SAVE_MS = 1000;

/**
 * Starts a reply to the message `parent`. It throws, and changes nothing, if a setting is bad.
 * @param {import("./library.js").Library} library
 * @param {Conversation} conversation
 * @param {Message} parent
 * @param {boolean} isSpoken
 */
export function startReply(library, conversation, parent, isSpoken) {
  const { isForPicture } = parent;
  const chosen = conversation.header.settings;
  const model = isForPicture ? namesAt(PAINT)[0] : (chosen.model ?? namesAt(CHAT)[0]);
  const settings = seeded({ ...chosen, model: model ?? "" });
  const call = requestFor(conversation.path(parent.id), settings);
  const reply = conversation.compose({ parent: parent.id, role: "assistant", content: "", isForPicture, settings });
  // A try that brought nothing is not worth a branch.
  const failed = conversation.childrenOf(parent.id).find((it) => it.error && !it.stats);
  if (failed) Object.assign(reply, { id: failed.id, created: failed.created });

  const abort = new AbortController();
  const stop = () => {
    reply.finish ??= "stopped";
    abort.abort();
    if (isSpoken) speaker.stop();
  };
  const save = () => conversation.messages.has(reply.id) && library.save(conversation, {}, reply);
  const leave = () => {
    stop();
    save();
  };
  conversation.running = { reply, stop };
  library.save(conversation, { leaf: reply.id, updated: Date.now() }, reply);
  const saving = setInterval(save, SAVE_MS);
  addEventListener("pagehide", leave);

  const received = isForPicture ? paint(call, reply, abort.signal) : write(call, reply, abort.signal);
  received
    .catch((error) => {
      if (abort.signal.aborted) return;
      Object.assign(reply, { finish: "error", error: messageOf(error) });
      checkServer();
    })
    .finally(() => {
      clearInterval(saving);
      removeEventListener("pagehide", leave);
      conversation.running = null;
      save();
      if (!reply.error) announce(`Reply: ${reply.content}`);
    });

  /** @type {typeof paint} */
  function write(call, reply, signal) {
    const play = isSpoken ? speaker.start(reply.id) : undefined;
    const spoken = isSpoken && { modalities: ["text", "audio"], audio: { format: "pcm16" } };
    return streamCompletion({ ...call, body: { ...call.body, ...spoken } }, signal, (choice, stats) => {
      addDelta(reply, choice.delta);
      if (stats.tokens > 0) reply.stats = stats;
      if (choice.finish_reason) reply.finish = choice.finish_reason;
      if (choice.delta.audio?.data) play?.(Uint8Array.from(atob(choice.delta.audio.data), (it) => it.charCodeAt(0)));
      library.onChange();
    });
  }
}

/**
 * @param {Message} reply
 * @param {{content?: string, reasoning?: string, tool_calls?: any[]}} delta
 */
function addDelta(reply, { content = "", reasoning, tool_calls = [] }) {
  reply.content += content;
  if (reasoning) reply.reasoning = (reply.reasoning ?? "") + reasoning;
  for (const { index, id, function: called } of tool_calls) {
    reply.calls ??= [];
    reply.calls[index] ??= { id, name: called.name, arguments: "" };
    reply.calls[index].arguments += called.arguments;
  }
}

/**
 * @param {import("../server/client.js").Call} call
 * @param {Message} reply
 * @param {AbortSignal} signal
 */
async function paint(call, reply, signal) {
  const asked = performance.now();
  const { data } = await (await send(call, signal)).json();
  const firstToken = (performance.now() - asked) / 1000;
  reply.pictures = [`data:image/png;base64,${data[0].b64_json}`];
  reply.stats = { promptTokens: 0, cachedTokens: 0, tokens: 0, firstToken, speed: 0 };
  reply.finish = "stop";
}
