// Small values that the browser keeps. A browser may refuse to, and the page then works without them.

/** @typedef {"localStorage" | "sessionStorage"} Place */

/**
 * Servers behind one proxy share an origin, so whatever is stored is named after the page's path.
 * @param {string} name
 */
export function scoped(name) {
  return `tokmill:${location.pathname}:${name}`;
}

/**
 * @param {string} name
 * @param {Place} [place]
 */
export function recall(name, place = "localStorage") {
  try {
    return window[place].getItem(scoped(name)) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {string} name
 * @param {string} value Empty forgets it.
 * @param {Place} [place]
 */
export function remember(name, value, place = "localStorage") {
  try {
    if (value) window[place].setItem(scoped(name), value);
    else window[place].removeItem(scoped(name));
  } catch (error) {
    console.warn(`${name} was not stored`, error);
  }
}
