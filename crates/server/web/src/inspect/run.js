// One reply, token by token, with the probabilities that the model gave.

import { requestFor } from "../chat/requests.js";
import { streamCompletion } from "../server/completion.js";
import { checkServer, server } from "../server/status.js";
import { messageOf } from "../ui/format.js";

/** @typedef {{token: string, logprob: number}} Candidate */

/**
 * @typedef {object} Token
 * @property {number} id
 * @property {string} token As the server spells it.
 * @property {string} text The characters that it completes.
 * @property {number} logprob
 * @property {Candidate[]} alternatives The likeliest first. It may be among them.
 */

const ALTERNATIVES = 8;

/**
 * @param {import("../chat/requests.js").Turn[]} turns
 * @param {import("../settings/fields.js").Settings} settings
 */
export function scoredRequest(turns, settings) {
  const call = requestFor(turns, settings);
  const top_logprobs = Math.min(ALTERNATIVES, server.info?.text?.max_logprobs ?? ALTERNATIVES);
  return { ...call, body: { ...call.body, logprobs: true, top_logprobs, return_token_ids: true } };
}

export class Run {
  /** @type {Token[]} */
  tokens = [];
  /** @type {import("../server/completion.js").Stats | undefined} */
  stats;
  /** The server's `finish_reason`, if it got to the end. */
  finish = "";
  error = "";
  isOver = false;

  /** @param {import("../server/client.js").Call} call */
  constructor(call) {
    this.call = call;
  }

  /**
   * @param {AbortSignal} signal
   * @param {() => void} onChange
   */
  async receive(signal, onChange) {
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    try {
      await streamCompletion(this.call, signal, (choice, stats) => {
        for (const [index, { token, logprob, bytes, top_logprobs }] of (choice.logprobs?.content ?? []).entries()) {
          const text = decoder.decode(new Uint8Array(bytes), { stream: true });
          this.tokens.push({ id: choice.token_ids[index], token, text, logprob, alternatives: top_logprobs });
        }
        this.stats = stats;
        this.finish = choice.finish_reason ?? "";
        onChange();
      });
    } catch (error) {
      if (!signal.aborted) this.error = messageOf(error);
      checkServer();
    }
    this.isOver = true;
    onChange();
  }

  perplexity() {
    return Math.exp(-this.tokens.reduce((sum, token) => sum + token.logprob, 0) / this.tokens.length);
  }
}

/**
 * The index of the first token that differs, or -1 if those that both have are the same.
 * @param {Run} one
 * @param {Run} other
 */
export function firstDifference(one, other) {
  return one.tokens.findIndex((token, index) => index < other.tokens.length && token.id !== other.tokens[index].id);
}
