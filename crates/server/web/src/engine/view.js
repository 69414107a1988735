// What the engine is doing, and what it is.

import { onServerChange, server } from "../server/status.js";
import { fill, h } from "../ui/dom.js";
import { count, messageOf } from "../ui/format.js";
import { Chart, WINDOW_SECONDS } from "./chart.js";
import { MEASURES } from "./measures.js";
import { between, readSample } from "./metrics.js";

const SAMPLE_MS = 1000;

/** @returns {import("../main.js").View} */
export function engineView() {
  /** @type {import("./metrics.js").Sample[]} */
  let samples = [];
  const charts = MEASURES.map((measure) => new Chart(measure));
  const grid = h("div", { class: "charts" }, ...charts.map((chart) => chart.element));
  const problem = h("p", { class: "problem", hidden: true });
  const facts = h("div", { class: "facts" });
  const element = h(
    "section",
    { class: "page engine", "aria-label": "Engine" },
    h("h1", {}, "Engine"),
    h("p", { class: "lead" }, `The last ${WINDOW_SECONDS / 60} minutes, for all of the server's clients.`),
    problem,
    grid,
    facts,
  );
  onServerChange(() => fill(facts, ...(server.info ? factsOf(server.info) : [])));

  function draw() {
    if (!element.hidden) for (const chart of charts) chart.draw(samples);
  }

  /** It runs behind the other views too, so the charts already show a chat that has just ended. */
  async function watch() {
    if (!document.hidden && server.state !== "locked") {
      const fault = await sample().catch((error) => `The charts have stopped. ${messageOf(error)}`);
      problem.textContent = fault;
      problem.hidden = !fault;
    }
    setTimeout(watch, SAMPLE_MS);
  }

  async function sample() {
    const latest = await readSample();
    const { gain } = between(samples.at(-1), latest);
    const hasRestarted = [...latest.values.keys()].some((name) => name.endsWith("_total") && gain(name) < 0);
    samples = hasRestarted ? [] : samples.filter((it) => it.seconds >= latest.seconds - WINDOW_SECONDS);
    samples.push(latest);
    grid.hidden = latest.values.size === 0;
    draw();
    return grid.hidden ? "There are no charts, because this server has no model that writes tokens." : "";
  }

  watch();
  return { element, show: draw };
}

/** @param {import("../server/status.js").Info} info */
function factsOf({ version, models, text }) {
  const served = card(
    "Served",
    models.map(({ names, route }) => [route, names.join(", ")]),
  );
  if (!text) return [served];
  const model = card("Model", [
    ["Model", text.model],
    ["Device", text.device],
    ["Pictures", text.takes_pictures ? "Read" : "Not read"],
    ["Sparse policies", text.sparse_policies.join(", ") || "None"],
    ["Release", `tokmill ${version}`],
  ]);
  const limits = card("Limits", [
    ["Context", `${count(text.max_model_len)} tokens`],
    ["KV pool", `${count(text.kv_tokens)} tokens`],
    ["Running at once", `${count(text.max_num_seqs)} requests`],
    ["One step", `${count(text.max_num_batched_tokens)} tokens`],
  ]);
  return [model, limits, served];
}

/**
 * @param {string} title
 * @param {string[][]} rows
 */
function card(title, rows) {
  const entries = rows.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("section", { class: "card", "aria-label": title }, h("h2", {}, title), h("dl", {}, ...entries));
}
