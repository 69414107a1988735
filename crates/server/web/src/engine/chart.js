// A measure over the last minutes. Its figure is the latest value, or the one under the pointer.

import { fill, h, svg } from "../ui/dom.js";
import { between } from "./metrics.js";

/** @typedef {import("./metrics.js").Sample} Sample */
/** @typedef {{age: number, values: number[]}} Point */

export const WINDOW_SECONDS = 120;

/** The drawing's own height. Its width is the window. */
const HEIGHT = 100;

export class Chart {
  #figure = h("div", { class: "figure" });
  #total = h("small", {});
  #top = h("span", { class: "axis" });
  #lines = svg("g");
  #cursor = svg("path", { class: "cursor" });
  /** @type {Point[]} */
  #points = [];
  /** The age under the pointer, or NaN. */
  #pointed = Number.NaN;

  /** @param {import("./measures.js").Measure} measure */
  constructor(measure) {
    this.measure = measure;
    const grid = svg("path", {
      class: "grid",
      d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0 ${y}H${WINDOW_SECONDS}`).join(""),
    });
    const size = { viewBox: `0 0 ${WINDOW_SECONDS} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
    const plot = svg("svg", size, grid, this.#lines, this.#cursor);
    const point = (/** @type {number} */ age) => {
      this.#pointed = age;
      this.#drawFigure();
    };
    plot.addEventListener("pointermove", ({ clientX }) => {
      const { right, width } = plot.getBoundingClientRect();
      point(((right - clientX) / width) * WINDOW_SECONDS);
    });
    plot.addEventListener("pointerleave", () => point(Number.NaN));
    const parts = [h("h3", {}, measure.title), this.#figure, this.#top, plot, this.#total];
    this.element = h("section", { class: "card chart", "aria-label": measure.title }, ...parts);
  }

  /** @param {Sample[]} samples The oldest first. */
  draw(samples) {
    const { series, format, total, least } = this.measure;
    const latest = samples.at(-1);
    if (!latest) return;
    this.#points = samples.slice(1).map((sample, index) => ({
      age: latest.seconds - sample.seconds,
      values: series.map(({ of }) => of(between(samples[index], sample))),
    }));
    const top = roundUp(Math.max(least, ...this.#points.flatMap((it) => it.values).filter(Number.isFinite)));
    fill(this.#lines, ...series.map((_, index) => this.#series(index, top)).reverse());
    this.#top.textContent = format(top);
    this.#total.textContent = total(between(undefined, latest));
    this.#drawFigure();
  }

  /**
   * @param {number} index
   * @param {number} top
   */
  #series(index, top) {
    /** @type {[x: number, y: number][][]} */
    const runs = [[]];
    for (const { age, values } of this.#points) {
      if (!Number.isFinite(values[index])) runs.push([]);
      else runs[runs.length - 1].push([WINDOW_SECONDS - age, HEIGHT * (1 - values[index] / top)]);
    }
    const drawn = runs.filter((run) => run.length > 0);
    const line = drawn.map((run) => `M${run.join("L")}`).join("");
    // A line of no length is a dot, by its round caps.
    const dots = drawn.map((run) => (run.length === 1 ? `M${run[0]}h0` : "")).join("");
    const area = drawn.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}z`).join("");
    const paths = Object.entries({ area, line, dots }).map(([kind, d]) => svg("path", { class: kind, d }));
    return svg("g", { class: `series-${index}` }, ...paths);
  }

  #drawFigure() {
    const measured = this.#points.filter((it) => it.values.every(Number.isFinite));
    const distance = (/** @type {Point} */ it) => Math.abs(it.age - (this.#pointed || 0));
    const nearest = measured.toSorted((one, other) => distance(one) - distance(other)).at(0);
    const figures = this.measure.series.map(({ label }, index) => {
      const value = nearest ? this.measure.format(nearest.values[index]) : "–";
      return h("span", { class: `series-${index}` }, h("b", {}, value), ` ${label}`);
    });
    fill(this.#figure, ...figures, nearest && nearest.age >= 2 && h("span", {}, `${Math.round(nearest.age)} s ago`));
    this.#cursor.setAttribute("d", nearest && this.#pointed ? `M${WINDOW_SECONDS - nearest.age} 0V${HEIGHT}` : "");
  }
}

/**
 * To 1, 2 or 5 times a power of ten.
 * @param {number} value
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((factor) => factor * power >= value) ?? 10);
}
