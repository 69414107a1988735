// One column of the comparison: its settings, and the reply that they gave.

import { describeStats } from "../server/completion.js";
import { SettingsForm } from "../settings/form.js";
import { fill, h } from "../ui/dom.js";
import { iconButton } from "../ui/icons.js";
import { TokenList } from "./tokens.js";

const MORE = `model system seed reasoning_effort top_p top_k min_p repetition_penalty presence_penalty
  frequency_penalty stop schema tools tool_choice`.split(/\s+/);

export class Side {
  /** @type {import("./run.js").Run | undefined} */
  run;
  #stats = h("div", { class: "stats" });
  #problem = h("p", { class: "problem", role: "alert", hidden: true });

  /**
   * @param {string} name
   * @param {{choose: (index: number) => void, showRequest: (side: Side) => void, onEdit: () => void}} actions
   */
  constructor(name, { choose, showRequest, onEdit }) {
    this.form = new SettingsForm(onEdit);
    this.tokens = new TokenList(`Tokens of ${name}`, choose);
    const heading = (/** @type {string} */ title) => h("h2", {}, h("span", { class: "letter" }, name), title);
    const code = iconButton("code", `Request of ${name} as code`, () => showRequest(this));
    this.settings = h(
      "section",
      { class: "card", "aria-label": `Settings of ${name}` },
      h("header", {}, heading("Settings"), code),
      this.form.group("attention", "pages", "temperature", "max_tokens"),
      h("details", { class: "section" }, h("summary", {}, "More"), this.form.group(...MORE)),
    );
    this.result = h(
      "section",
      { class: "card result", "aria-label": `Reply of ${name}`, hidden: true },
      h("header", {}, heading("Reply")),
      this.#problem,
      this.tokens.element,
      this.#stats,
      this.tokens.details,
    );
  }

  /** @param {import("./run.js").Run | undefined} run */
  start(run) {
    this.run = run;
    this.tokens.clear();
  }

  /**
   * @param {number} chosen
   * @param {number} difference
   */
  draw(chosen, difference) {
    const { run } = this;
    this.result.hidden = !run;
    if (!run) return;
    this.result.ariaBusy = String(!run.isOver);
    this.#problem.hidden = !run.error;
    if (this.#problem.textContent !== run.error) this.#problem.textContent = run.error;
    this.tokens.draw(run.tokens, chosen, difference);
    const figures = describeStats(run.stats);
    if (run.tokens.length > 0) figures.push(`perplexity ${run.perplexity().toFixed(2)}`, `seed ${run.call.body?.seed}`);
    if (run.finish === "length") figures.push("cut off at the limit");
    fill(this.#stats, ...figures.map((figure) => h("span", {}, figure)));
  }
}
