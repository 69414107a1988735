// Reads /metrics, and turns its counters into rates.

import { get } from "../server/client.js";

/**
 * One engine's metrics at one time, by their names without `vllm:`. Those of one name are added up.
 * @typedef {{seconds: number, values: Map<string, number>}} Sample
 */

/** @typedef {(name: string) => number} Reader */

/**
 * @typedef {object} Interval
 * @property {Reader} now A gauge.
 * @property {Reader} gain How much a counter has grown.
 * @property {number} seconds
 */

const LINE = /^vllm:(\w+)\{model_name="((?:\\.|[^"\\])*)".*\} (\S+)$/gm;

/** The text model's, or else Whisper's: whichever comes first. */
export async function readSample() {
  const text = await (await get("/metrics", AbortSignal.timeout(10_000))).text();
  const lines = [...text.matchAll(LINE)];
  /** @type {Sample} */
  const sample = { seconds: performance.now() / 1000, values: new Map() };
  for (const [, name, model, value] of lines) {
    if (model === lines[0][2]) sample.values.set(name, (sample.values.get(name) ?? 0) + Number(value));
  }
  return sample;
}

/**
 * @param {Sample | undefined} before Absent for all the time since the server started.
 * @param {Sample} after
 * @returns {Interval}
 */
export function between(before, after) {
  const now = (/** @type {string} */ name) => after.values.get(name) ?? 0;
  const gain = (/** @type {string} */ name) => now(name) - (before?.values.get(name) ?? 0);
  return { now, gain, seconds: after.seconds - (before?.seconds ?? Number.NaN) };
}
