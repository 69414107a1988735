import { h } from "./dom.js";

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
    if (event.key !== "Enter" || event.isComposing || startsLine) return;
    event.preventDefault();
    submit();
  });
  return field;
}
