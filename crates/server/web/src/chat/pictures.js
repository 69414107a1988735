// Pictures in messages.

import { openDialog } from "../ui/dialogs.js";
import { h } from "../ui/dom.js";

export const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp"];

/** The server's limit. */
const MAX_MIB = 32;

/**
 * A file as a data URL. A bad one is refused now, since it would spoil every later request of its conversation.
 * @param {File} file
 * @returns {Promise<string>}
 */
export async function readPicture(file) {
  if (!PICTURE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG or WebP picture.`);
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MAX_MIB} MiB. Scale it down.`);
  const decoded = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is damaged, or is not the kind of picture that its name says.`);
  });
  decoded.close();
  const reader = new FileReader();
  return new Promise((resolve, reject) => {
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

/**
 * A picture that opens at its full size.
 * @param {string} src
 * @param {string} alt
 */
export function thumbnail(src, alt) {
  const save = () => h("a", { class: "button", href: src, download: "picture" }, "Save");
  const onclick = () =>
    openDialog("Picture", h("img", { class: "whole", src, alt }), h("div", { class: "row" }, save()));
  return h("button", { type: "button", class: "thumbnail", onclick }, h("img", { src, alt }));
}
