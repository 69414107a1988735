import { h } from "./dom.js";
import { notify, notifyError } from "./notices.js";

/** @param {string} text */
export async function copy(text) {
  try {
    if (isSecureContext) await navigator.clipboard.writeText(text);
    else copyBySelection(text);
    notify("Copied");
  } catch {
    notifyError("The browser does not let this page copy. Select the text, and copy it yourself.");
  }
}

/**
 * A server on another machine is usually reached by plain HTTP, where browsers offer no `navigator.clipboard`.
 * @param {string} text
 */
function copyBySelection(text) {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const field = h("textarea", { class: "unseen", readonly: true }, text);
  (document.querySelector("dialog:modal") ?? document.body).append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus();
  if (!isCopied) throw new Error("not copied");
}
