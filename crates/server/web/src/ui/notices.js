// Short messages at the foot of the page, which screen readers also speak.

import { h } from "./dom.js";
import { messageOf } from "./format.js";
import { iconButton } from "./icons.js";

const SHOWN_MS = 3000;

export const notices = h("div", { class: "notices", popover: "manual", "aria-live": "polite" });

/** @param {string} text */
export function notify(text) {
  const notice = h("div", { class: "notice" }, text);
  show(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}

/**
 * It stays until it is dismissed, or another notice comes.
 * @param {unknown} error
 */
export function notifyError(error) {
  const dismiss = iconButton("close", "Dismiss", () => notices.replaceChildren());
  show(h("div", { class: "notice failure", role: "alert" }, messageOf(error), dismiss));
}

/**
 * For screen readers alone.
 * @param {string} text
 */
export function announce(text) {
  const notice = h("div", { class: "unseen" }, text);
  notices.togglePopover(true);
  notices.append(notice);
  setTimeout(() => notice.remove(), SHOWN_MS);
}

/** @param {HTMLElement} notice */
function show(notice) {
  // What opened last is on top, also of a dialog.
  notices.togglePopover(false);
  notices.togglePopover(true);
  notices.replaceChildren(notice);
}
