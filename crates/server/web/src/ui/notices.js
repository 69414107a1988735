// Short messages at the foot of the page, which screen readers also speak.

import { h } from "./dom.js";
import { messageOf } from "./format.js";
import { iconButton } from "./icons.js";

const SHOWN_MS = 3000;

export const notices = h("div", { class: "notices", "aria-live": "polite" });

/** @param {string} text */
export function notify(text) {
  const notice = h("div", { class: "notice" }, text);
  notices.replaceChildren(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}

/**
 * It stays until it is dismissed, or another notice comes.
 * @param {unknown} error
 */
export function notifyError(error) {
  const dismiss = iconButton("close", "Dismiss", () => notices.replaceChildren());
  notices.replaceChildren(h("div", { class: "notice failure", role: "alert" }, messageOf(error), dismiss));
}

/**
 * For screen readers alone.
 * @param {string} text
 */
export function announce(text) {
  const notice = h("div", { class: "unseen" }, text);
  notices.append(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}
