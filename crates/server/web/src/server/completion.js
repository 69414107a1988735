// Streams a chat completion, and times it.

import { count, counted, duration, rate } from "../ui/format.js";
import { eventsOf, send } from "./client.js";

/**
 * The times are in seconds, and include the network.
 * @typedef {object} Stats
 * @property {number} promptTokens
 * @property {number} cachedTokens
 * @property {number} tokens
 * @property {number} firstToken From the request to the first token.
 * @property {number} speed In tokens a second, from the first arrival to the last. 0 if all came at once.
 */

/** With these, a reply that is stopped still has its counts. */
export const STREAMED = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };

/**
 * @param {import("./client.js").Call} call Its body includes `STREAMED`.
 * @param {AbortSignal} signal
 * @param {(choice: any, stats: Stats) => void} take Gets the choice of each chunk.
 */
export async function streamCompletion(call, signal, take) {
  const asked = performance.now();
  const stats = { promptTokens: 0, cachedTokens: 0, tokens: 0, firstToken: 0, speed: 0 };
  // Several tokens may be in the first arrival, and they took none of the time since.
  let firstCount = 0;
  for await (const events of eventsOf(await send(call, signal))) {
    const seconds = (performance.now() - asked) / 1000;
    for (const { error, choices, usage } of events) {
      if (error) throw new Error(`The server ended the reply: ${error.message}`);
      if (usage?.completion_tokens > stats.tokens) {
        stats.firstToken ||= seconds;
        stats.tokens = usage.completion_tokens;
        if (seconds === stats.firstToken) firstCount = stats.tokens;
        else stats.speed = (stats.tokens - firstCount) / (seconds - stats.firstToken);
        stats.promptTokens = usage.prompt_tokens;
        stats.cachedTokens = usage.prompt_tokens_details.cached_tokens;
      }
      if (choices[0]) take(choices[0], stats);
    }
  }
}

/** @param {Stats | undefined} stats */
export function describeStats(stats) {
  if (!stats?.tokens) return [];
  const speed = stats.speed > 0 ? [`${rate(stats.speed)} tokens/s`] : [];
  return [
    ...speed,
    counted(stats.tokens, "token"),
    `first in ${duration(stats.firstToken)}`,
    `${count(stats.cachedTokens)} of ${count(stats.promptTokens)} cached`,
  ];
}
