// Line drawings on a grid of 24 by 24, and the buttons that show them.

import { h, svg } from "./dom.js";

const PATHS = {
  logo: "M12 12V1l7 5zh11l-5 7zv11l-7-5zH1l5-7z",
  add: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  code: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  upload: "M12 16V5M7 9l5-5 5 5M5 20h14",
  edit: "M4 20l1-4L16.5 4.5l3 3L8 19zM14 7l3 3",
  inspect: "M4 10.5a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M15.5 15.5L20 20",
  key: "M3 15a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0M11 12l9-8M17 7l3 3",
  left: "M14 6l-6 6 6 6",
  right: "M10 6l6 6-6 6",
  down: "M12 5v14M6 13l6 6 6-6",
  microphone: "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM5.5 11a6.5 6.5 0 0 0 13 0M12 17.5V21",
  paint: "M10 5l2 6 6 2-6 2-2 6-2-6-6-2 6-2zM19 3v4M17 5h4",
  picture: "M4 5h16v14H4zM4 16l5-5 5 5 2-2 4 4M15.5 9h.01",
  repeat: "M19.5 13a7.5 7.5 0 1 1-2.5-6.5L20 9M20 4v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  settings: "M4 8h9M17 8h3M4 16h3M11 16h9M13 8a2 2 0 1 0 4 0a2 2 0 1 0-4 0M7 16a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
  sidebar: "M4 5h16v14H4zM9.5 5v14",
  speaker: "M4 9.5h3L12 5v14l-5-4.5H4zM15.5 9.5a4 4 0 0 1 0 5M18.5 7a8 8 0 0 1 0 10",
  stop: "M7 7h10v10H7z",
  theme: "M4 12a8 8 0 1 0 16 0a8 8 0 1 0-16 0M12 4v16M12 9l4-4M12 14l7-6M12 19l8-7",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  const attributes = { class: `icon icon-${name}`, viewBox: "0 0 24 24", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}

/**
 * A button that shows an icon alone.
 * @param {IconName} name
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {import("./dom.js").Attributes} [attributes]
 */
export function iconButton(name, label, onclick, attributes = {}) {
  const own = { type: "button", class: "tool", title: label, "aria-label": label, onclick };
  return h("button", { ...own, ...attributes }, icon(name));
}

/**
 * A button that shows its label.
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {IconName} [name]
 */
export function button(label, onclick, name) {
  return h("button", { type: "button", class: "button", onclick }, name && icon(name), label);
}

/**
 * The button that submits a form.
 * @param {string} label
 */
export function submitButton(label) {
  return h("button", { class: "button primary" }, label);
}
