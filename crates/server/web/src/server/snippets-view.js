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
    const whole = languages[chosen].write(call);
    // A picture's megabytes would take the browser seconds to lay out.
    const shown = whole.replace(/("data:image\/\w+;base64,[\w+/]{24})[\w+/=]+"/g, '$1…"');
    code.showCode(shown, languages[chosen].language, whole);
  };
  choose(0);
  const hint = hasKey() && h("small", {}, "It reads your key from TOKMILL_API_KEY.");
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
