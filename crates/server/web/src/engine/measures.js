// What each chart shows.

import { count, duration, percent, rate } from "../ui/format.js";

/** @typedef {import("./metrics.js").Interval} Interval */

/**
 * @typedef {object} Measure
 * @property {string} title
 * @property {{label: string, of: (interval: Interval) => number}[]} series NaN is an interval with nothing to measure.
 * @property {(value: number) => string} format
 * @property {(all: Interval) => string} total A line about all the time since the server started.
 * @property {number} least The axis goes at least this high.
 */

/** @type {Measure[]} */
export const MEASURES = [
  throughput("Generation", "generation_tokens_total"),
  throughput("Prompts", "prompt_tokens_total"),
  latency("Time to first token", "time_to_first_token_seconds"),
  latency("Time between tokens", "inter_token_latency_seconds"),
  {
    title: "Queue",
    series: [
      { label: "running", of: ({ now }) => now("num_requests_running") },
      { label: "waiting", of: ({ now }) => now("num_requests_waiting") },
    ],
    format: count,
    total: ({ gain }) => `${count(gain("request_success_total"))} finished`,
    least: 2,
  },
  {
    title: "KV in use",
    series: [{ label: "", of: ({ now }) => now("kv_cache_usage_perc") }],
    format: percent,
    total: ({ gain }) => `${count(gain("num_preemptions_total"))} preempted`,
    least: 0.01,
  },
  share("Cache hits", "prefix_cache_hits_total", "prefix_cache_queries_total"),
  share("Accepted drafts", "spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"),
];

/**
 * @param {string} title
 * @param {string} counter
 * @returns {Measure}
 */
function throughput(title, counter) {
  const series = [{ label: "tokens/s", of: (/** @type {Interval} */ it) => it.gain(counter) / it.seconds }];
  return { title, series, format: rate, total: ({ gain }) => `${count(gain(counter))} tokens in all`, least: 10 };
}

/**
 * @param {string} title
 * @param {string} histogram
 * @returns {Measure}
 */
function latency(title, histogram) {
  const mean = (/** @type {Interval} */ { gain }) => gain(`${histogram}_sum`) / gain(`${histogram}_count`);
  const total = (/** @type {Interval} */ all) => (mean(all) >= 0 ? `${duration(mean(all))} on average` : "None yet");
  return { title, series: [{ label: "", of: mean }], format: duration, total, least: 0.001 };
}

/**
 * @param {string} title
 * @param {string} part
 * @param {string} whole
 * @returns {Measure}
 */
function share(title, part, whole) {
  return {
    title,
    series: [{ label: "", of: ({ gain }) => gain(part) / gain(whole) }],
    format: percent,
    total: ({ gain }) => `${count(gain(part))} of ${count(gain(whole))} tokens in all`,
    least: 1,
  };
}
