// Files on the user's side.

import { h } from "./dom.js";

/**
 * @param {string} accept
 * @param {(files: File[]) => unknown} take
 */
export function chooseFiles(accept, take) {
  const input = h("input", { type: "file", accept, multiple: true });
  input.addEventListener("change", () => take([...(input.files ?? [])]));
  input.click();
}

/**
 * @param {string} name
 * @param {Blob} contents
 */
export function download(name, contents) {
  const href = URL.createObjectURL(contents);
  h("a", { href, download: name }).click();
  // The browser may first ask where to put it.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
