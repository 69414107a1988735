// Fields for text of several lines.

import { h } from "./dom.js";
import { recall, remember } from "./preferences.js";

/**
 * A field that is as tall as its text. Enter submits it and Shift-Enter starts a line; on a phone, Enter starts a line.
 * @param {import("./dom.js").Attributes} attributes
 * @param {() => void} submit
 */
export function growingTextarea(attributes, submit) {
  const field = h("textarea", { class: "growing", rows: 1, dir: "auto", ...attributes });
  const fit = () => {
    field.style.height = "auto";
    field.style.height = `${field.scrollHeight + field.offsetHeight - field.clientHeight}px`;
  };
  field.addEventListener("input", fit);
  new IntersectionObserver(fit).observe(field);
  field.addEventListener("keydown", (event) => {
    const startsLine = event.shiftKey || matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || isForInputMethod(event) || startsLine) return;
    event.preventDefault();
    submit();
  });
  return field;
}

/**
 * Whether a key confirms or cancels a word of an input method. Safari marks the last such key only by its code.
 * @param {KeyboardEvent} event
 */
export function isForInputMethod(event) {
  return event.isComposing || event.keyCode === 229;
}

/**
 * Keeps what is typed in a field for as long as the tab is open, and restores what was kept under this name.
 * @param {HTMLTextAreaElement} field
 * @param {string} name
 */
export function keepDraft(field, name) {
  field.value = draftOf(name) || field.value;
  field.addEventListener("input", () => remember(`draft:${name}`, field.value, "sessionStorage"));
  return field;
}

/** @param {string} name */
export function draftOf(name) {
  return recall(`draft:${name}`, "sessionStorage");
}

/** @param {string} name */
export function forgetDraft(name) {
  remember(`draft:${name}`, "", "sessionStorage");
}
