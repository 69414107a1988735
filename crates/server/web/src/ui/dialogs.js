// What opens over the page, or beside it.

import { h } from "./dom.js";
import { button, iconButton, submitButton } from "./icons.js";

/** Where a panel fits beside the conversation. */
export const isWide = matchMedia("(min-width: 60rem)");

/**
 * @param {string} title
 * @param {string} kind Its class.
 * @param {import("./dom.js").Child[]} content
 */
function titled(title, kind, content) {
  const close = iconButton("close", `Close ${title.toLowerCase()}`, () => dialog.close());
  const inside = h("div", { class: "inside" }, h("header", {}, h("h2", {}, title), close), ...content);
  const dialog = h("dialog", { class: kind, "aria-label": title }, inside);
  // Only a press on the backdrop has the dialog itself as its target.
  dialog.addEventListener("mousedown", (event) => event.target === dialog && dialog.close());
  return dialog;
}

/**
 * @param {string} title
 * @param {import("./dom.js").Child[]} content
 */
export function openDialog(title, ...content) {
  const dialog = titled(title, "sheet", content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Opens a form, and calls `accept` if it is submitted.
 * @param {string} title
 * @param {import("./dom.js").Child[]} content
 * @param {string} verb The label of its button.
 * @param {() => unknown} accept
 */
export function ask(title, content, verb, accept) {
  const cancel = button("Cancel", () => dialog.close());
  const form = h("form", { class: "stack" }, ...content, h("div", { class: "row end" }, cancel, submitButton(verb)));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    dialog.close();
    accept();
  });
  const dialog = openDialog(title, form);
  dialog.classList.add("narrow");
  (form.querySelector("input") ?? cancel).focus();
}

/**
 * A panel that stands beside the conversation on a wide screen, and slides over it on a narrow one.
 * @param {string} title
 * @param {"left" | "right"} side
 * @param {import("./icons.js").IconName} iconName
 * @param {import("./dom.js").Child[]} content
 */
export function panel(title, side, iconName, ...content) {
  const element = titled(title, `panel ${side}`, content);
  const toggle = iconButton(iconName, title, () => {
    if (element.open) element.close();
    else if (isWide.matches) element.show();
    else element.showModal();
  });
  toggle.ariaExpanded = "false";
  new MutationObserver(() => {
    toggle.ariaExpanded = String(element.open);
  }).observe(element, { attributeFilter: ["open"] });
  isWide.addEventListener("change", () => element.close());
  return { element, toggle };
}
