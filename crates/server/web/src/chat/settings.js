// The panel with a conversation's settings.

import { CHAT, onServerChange, PAINT, serves } from "../server/status.js";
import { FOR_PICTURES } from "../settings/fields.js";
import { panel } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { button } from "../ui/icons.js";

const PENALTIES = ["repetition_penalty", "presence_penalty", "frequency_penalty"];

/**
 * @param {import("../settings/form.js").SettingsForm} form
 * @param {() => void} reset
 */
export function settingsPanel(form, reset) {
  const section = (/** @type {string} */ title, /** @type {string[]} */ ...names) =>
    h("details", { class: "section" }, h("summary", {}, title), form.group(...names));
  const forText = h(
    "div",
    {},
    form.group("system", "temperature", "max_tokens", "seed", "reasoning_effort", "attention", "pages"),
    section("More sampling", "top_p", "top_k", "min_p", ...PENALTIES, "stop"),
    section("Structured output", "schema"),
    section("Tool calls", "tools", "tool_choice"),
  );
  const forPictures = section("Picture generation", ...FOR_PICTURES);
  onServerChange(() => {
    forText.hidden = !serves(CHAT);
    forPictures.hidden = !serves(PAINT);
    forPictures.open ||= serves(PAINT) && !serves(CHAT);
  });
  const hint = h("small", {}, "They belong to this conversation. A new one starts with those that you set last.");
  const footer = h("footer", { class: "stack" }, hint, h("div", { class: "row" }, button("Reset all", reset)));
  return panel("Settings", "right", "settings", h("div", {}, forText, forPictures), footer);
}
