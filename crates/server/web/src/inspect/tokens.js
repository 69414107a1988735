// A reply's tokens, each coloured by its probability, and the alternatives of the one that is chosen.

import { fill, h } from "../ui/dom.js";
import { count, percent } from "../ui/format.js";

/** @typedef {import("./run.js").Token} Token */

/** The least probability of each colour but the last. */
const LEVELS = [0.9, 0.5, 0.2, 0.05];

let lists = 0;

export function legend() {
  const labels = [...LEVELS.map((least) => `≥ ${percent(least)}`), "less"];
  const swatches = labels.map((label, level) => h("span", { class: `token level-${level}` }, label));
  return h("div", { class: "legend" }, "Probability", ...swatches);
}

export class TokenList {
  /** @type {HTMLElement[]} */
  #shown = [];
  #id = `tokens-${++lists}`;
  #chosen = -1;
  details = h("div", { class: "alternatives", "aria-live": "polite" });

  /**
   * @param {string} label
   * @param {(index: number) => void} choose
   */
  constructor(label, choose) {
    const attributes = { class: "tokens", role: "listbox", "aria-orientation": "horizontal", tabindex: 0 };
    this.element = h("div", { ...attributes, "aria-label": label });
    this.element.addEventListener("click", ({ target }) => {
      const index = this.#shown.indexOf(/** @type {HTMLElement} */ (target));
      if (index >= 0) choose(index);
    });
    this.element.addEventListener("keydown", (event) => {
      const last = this.#shown.length - 1;
      const index = { ArrowLeft: this.#chosen - 1, ArrowRight: this.#chosen + 1, Home: 0, End: last }[event.key];
      if (index === undefined || last < 0) return;
      event.preventDefault();
      choose(Math.max(0, Math.min(last, index)));
    });
  }

  clear() {
    this.#shown = [];
    this.#chosen = -1;
    fill(this.element);
    fill(this.details);
  }

  /**
   * @param {Token[]} tokens
   * @param {number} chosen
   * @param {number} difference The first token that differs from the other reply's, or -1.
   */
  draw(tokens, chosen, difference) {
    for (const token of tokens.slice(this.#shown.length)) this.#append(token);
    this.#shown[difference]?.classList.add("differs");
    const index = chosen < tokens.length ? chosen : -1;
    if (index === this.#chosen) return;
    this.#shown[this.#chosen]?.removeAttribute("aria-selected");
    this.#chosen = index;
    if (index < 0) return fill(this.details);
    const element = this.#shown[index];
    element.ariaSelected = "true";
    this.element.setAttribute("aria-activedescendant", element.id);
    const { scrollTop, clientHeight } = this.element;
    const isInSight =
      element.offsetTop >= scrollTop && element.offsetTop + element.offsetHeight <= scrollTop + clientHeight;
    if (!isInSight) this.element.scrollTop = element.offsetTop - clientHeight / 2;
    fill(this.details, ...alternativesOf(tokens[index], index));
  }

  /** @param {Token} token */
  #append({ token, text, logprob }) {
    const probability = Math.exp(logprob);
    const level = LEVELS.filter((least) => probability < least).length;
    const id = `${this.#id}-${this.#shown.length}`;
    const title = `${spelled(token)}  ${percent(probability)}`;
    const shown = text.replaceAll("\n", "↵\n") || "·";
    const element = h("span", { id, class: `token level-${level}`, role: "option", title }, shown);
    // With a block for each line, the browser lays out only the last one again as tokens arrive.
    if (this.#shown.at(-1)?.textContent.endsWith("\n") ?? true) this.element.append(h("div", { role: "none" }));
    this.element.lastElementChild?.append(element);
    this.#shown.push(element);
  }
}

/**
 * @param {Token} drawn
 * @param {number} index
 */
function alternativesOf(drawn, index) {
  const rank = drawn.alternatives.findIndex((it) => it.token === drawn.token && it.logprob === drawn.logprob);
  const candidates = rank < 0 ? [...drawn.alternatives, drawn] : drawn.alternatives;
  const rows = candidates.map(({ token, logprob }, place) => {
    const bar = h("span", { class: "bar" });
    bar.style.width = `${100 * Math.exp(logprob)}%`;
    const isDrawn = place === (rank < 0 ? candidates.length - 1 : rank);
    return h(
      "tr",
      { class: isDrawn && "drawn" },
      h("th", { scope: "row" }, h("code", {}, spelled(token)), isDrawn && h("small", {}, "drawn")),
      h("td", { class: "gauge" }, bar),
      h("td", {}, percent(Math.exp(logprob))),
      h("td", { class: "logprob", title: `logprob ${logprob}` }, logprob.toFixed(3)),
    );
  });
  return [h("table", {}, h("caption", {}, `Token ${count(index + 1)}, id ${drawn.id}`), h("tbody", {}, ...rows))];
}

/**
 * With its white space in sight.
 * @param {string} token
 */
function spelled(token) {
  return token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
}
