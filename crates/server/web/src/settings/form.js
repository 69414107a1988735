// The controls for a set of settings.

import { onServerChange, server } from "../server/status.js";
import { fill, h } from "../ui/dom.js";
import { FIELDS, faultOf } from "./fields.js";

/** @typedef {import("./fields.js").Settings} Settings */

/** They mean nothing to a server that has no sparse policy. */
const FOR_SPARSE = ["attention", "pages"];

let controls = 0;

export class SettingsForm {
  /** @type {Settings} */
  values = {};
  /** @type {(() => void)[]} */
  #redraws = [];

  /** @param {(values: Settings) => void} [onChange] */
  constructor(onChange) {
    this.onChange = onChange;
    onServerChange(() => this.show(this.values));
  }

  /** @param {Settings} values */
  show(values) {
    this.values = values;
    for (const redraw of this.#redraws) redraw();
  }

  /**
   * A grid of these settings.
   * @param {string[]} names
   */
  group(...names) {
    return h("div", { class: "fields" }, ...names.map((name) => this.#field(name)));
  }

  /** @param {string} name */
  #field(name) {
    const { label, control: kind, hint } = FIELDS[name];
    const id = `setting-${++controls}`;
    const note = h("small", { id: `${id}-note` });
    const control = this.control(name, { id, "aria-describedby": note.id });
    const isWide = kind === "text" || kind === "json" || name === "model";
    const field = h(
      "div",
      { class: isWide ? "field wide" : `field for-${name}` },
      h("label", { for: id }, label),
      control,
      note,
    );
    this.#redraws.push(() => {
      const fault = faultOf(name, this.values[name] ?? "");
      control.ariaInvalid = String(fault !== "");
      note.textContent = fault || (hint ?? "");
      note.className = fault ? "fault" : "";
      const isUnused = name === "pages" && this.values.attention === "dense";
      const isAbsent = FOR_SPARSE.includes(name) && !this.values[name] && !server.info?.text?.sparse_policies.length;
      field.hidden = isUnused || isAbsent;
    });
    return field;
  }

  /**
   * A setting's control, without a label.
   * @param {string} name
   * @param {import("../ui/dom.js").Attributes} attributes
   */
  control(name, attributes) {
    const { control: kind, placeholder, choices } = FIELDS[name];
    const typed = { ...attributes, placeholder, autocomplete: "off", spellcheck: String(kind === "text") };
    const control =
      kind === "choice"
        ? h("select", attributes)
        : kind === "text" || kind === "json"
          ? h("textarea", { ...typed, class: kind, rows: 2 })
          : h("input", { ...typed, inputmode: kind === "number" && "decimal" });
    control.addEventListener("input", () => {
      const entries = Object.entries({ ...this.values, [name]: control.value });
      this.show(Object.fromEntries(entries.filter(([, text]) => text !== "")));
      this.onChange?.(this.values);
    });
    this.#redraws.push(() => {
      const value = this.values[name] ?? "";
      if (choices) offer(control, choices(), value);
      if (control.value !== value) control.value = value;
    });
    return control;
  }
}

/**
 * A value that the server no longer offers stays chosen, so that nothing else answers in its place unnoticed.
 * @param {HTMLElement} select
 * @param {[value: string, label: string][]} choices
 * @param {string} chosen
 */
function offer(select, choices, chosen) {
  const isKnown = chosen === "" || choices.some(([value]) => value === chosen);
  const isServed = !server.info || choices.some(([, label]) => label === chosen);
  const all = isKnown ? choices : [...choices, [chosen, isServed ? chosen : `${chosen} (not served)`]];
  // To replace the options would close a list that is open.
  if (select.dataset.offered === JSON.stringify(all)) return;
  select.dataset.offered = JSON.stringify(all);
  fill(select, ...all.map(([value, label]) => h("option", { value }, label)));
}
