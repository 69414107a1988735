// A description of elements, and the least change that brings the page in line with a new one. So text that is
// already shown keeps its layout, its selection and its scroll position while a reply grows.

import { h } from "../ui/dom.js";

/** @typedef {string | Branch} Tree */
/** @typedef {{tag: keyof HTMLElementTagNameMap, attributes: Record<string, string>, children: Tree[]}} Branch */

/**
 * @param {Branch["tag"]} tag
 * @param {Tree[]} children
 * @param {Branch["attributes"]} [attributes]
 * @returns {Branch}
 */
export function branch(tag, children, attributes = {}) {
  return { tag, attributes, children };
}

/**
 * @param {Node} parent Its children are those that `before` describes.
 * @param {Tree[]} before
 * @param {Tree[]} after
 */
export function patch(parent, before, after) {
  if (before === after) return;
  for (let index = before.length; index > after.length; index--) parent.lastChild?.remove();
  let node = parent.firstChild;
  after.forEach((tree, index) => {
    const old = before[index];
    const next = node?.nextSibling ?? null;
    if (!node) parent.appendChild(create(tree));
    else if (old !== tree) update(node, old, tree);
    node = next;
  });
}

/**
 * @param {ChildNode} node
 * @param {Tree} old
 * @param {Tree} tree
 */
function update(node, old, tree) {
  if (typeof old === "string" && typeof tree === "string" && tree.startsWith(old)) {
    /** @type {Text} */ (node).appendData(tree.slice(old.length));
  } else if (typeof old !== "string" && typeof tree !== "string" && isSameElement(old, tree)) {
    patch(node, old.children, tree.children);
  } else {
    node.replaceWith(create(tree));
  }
}

/**
 * @param {Branch} one
 * @param {Branch} other
 */
function isSameElement(one, other) {
  const names = Object.keys({ ...one.attributes, ...other.attributes });
  return one.tag === other.tag && names.every((name) => one.attributes[name] === other.attributes[name]);
}

/**
 * @param {Tree} tree
 * @returns {Node}
 */
function create(tree) {
  if (typeof tree === "string") return new Text(tree);
  const element = h(tree.tag, tree.attributes);
  for (const child of tree.children) element.append(create(child));
  return element;
}
