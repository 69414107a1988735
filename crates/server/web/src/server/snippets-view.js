import { Markdown } from "../markdown/view.js";
import { openDialog } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";
import { button } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { hasKey } from "./client.js";
import { asCurl, asPython } from "./snippets.js";

/**
 * A request as curl or as Python, with buttons that choose.
 * @param {import("./client.js").Call} call
 */
export function snippets(call) {
  const code = new Markdown();
  const languages = [
    { label: "curl", language: "sh", write: asCurl },
    { label: "Python", language: "python", write: asPython },
  ];
  const buttons = languages.map(({ label }, index) => button(label, () => choose(index)));
  const choose = (/** @type {number} */ chosen) => {
    buttons.forEach((each, index) => {
      each.ariaPressed = String(index === chosen);
    });
    code.showCode(languages[chosen].write(call), languages[chosen].language);
  };
  choose(0);
  const hint = hasKey() && h("small", {}, "Set TOKMILL_API_KEY to your key before you run it.");
  return h("div", { class: "stack snippets" }, h("div", { class: "segments" }, ...buttons), code.element, hint);
}

/** @param {() => import("./client.js").Call} build It may find fault with the settings. */
export function showRequest(build) {
  try {
    openDialog("Request as code", snippets(build()));
  } catch (error) {
    notifyError(error);
  }
}
