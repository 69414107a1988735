// The API reference.

import { Markdown } from "../markdown/view.js";
import { addressOf, get } from "../server/client.js";
import { snippets } from "../server/snippets-view.js";
import { onServerChange, server } from "../server/status.js";
import { fill, h } from "../ui/dom.js";
import { messageOf } from "../ui/format.js";
import { exampleOf, routesOf } from "./openapi.js";

/** @typedef {import("./openapi.js").Route} Route */

/** @returns {import("../main.js").View} */
export function referenceView() {
  /** @type {{route: Route, element: HTMLElement}[]} */
  let entries = [];
  /** The document that is shown. */
  let shown = "";
  const label = "Search routes and fields";
  const search = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: filter });
  const list = h("div", { class: "routes" });
  const none = h("p", { class: "tip", hidden: true }, "No route or field matches.");
  const problem = h("p", { class: "problem", hidden: true });
  const lead = [
    "The routes of this server. OpenAI's clients take ",
    h("code", {}, addressOf("/v1")),
    " as their base URL.",
  ];
  const parts = [h("h1", {}, "API"), h("p", { class: "lead" }, ...lead), problem, search, list, none];
  const element = h("section", { class: "page reference", "aria-label": "API", hidden: true }, ...parts);

  async function load() {
    if (element.hidden || !server.info) return;
    try {
      const text = await (await get("/openapi.json")).text();
      problem.hidden = true;
      if (text === shown) return;
      shown = text;
      // The models' routes come before those for operators.
      const rank = (/** @type {Route} */ route) =>
        Number(!route.path.startsWith("/v1/")) * 2 + Number(route.path.startsWith("/v1/models"));
      const routes = routesOf(JSON.parse(text)).sort((one, other) => rank(one) - rank(other));
      entries = routes.map((route) => ({ route, element: entryOf(route) }));
      fill(list, ...entries.map((entry) => entry.element));
      filter();
    } catch (error) {
      problem.hidden = false;
      problem.textContent = messageOf(error);
    }
  }

  function filter() {
    const sought = search.value.trim().toLowerCase();
    for (const { route, element } of entries) {
      const words = [route.path, route.summary, ...route.fields.map((field) => field.name)];
      element.hidden = !words.some((word) => word.toLowerCase().includes(sought));
    }
    none.hidden = entries.some((entry) => !entry.element.hidden);
  }

  onServerChange(load);
  return { element, show: load };
}

/** @param {Route} route */
function entryOf(route) {
  const { method, path, summary } = route;
  const title = [h("span", { class: `method ${method}` }, method), h("code", {}, path), h("span", {}, summary)];
  const body = h("div", { class: "stack" });
  const entry = h("details", { class: "route" }, h("summary", {}, ...title), body);
  entry.addEventListener("toggle", () => entry.open && fill(body, ...detailsOf(route)));
  return entry;
}

/** @param {Route} route */
function detailsOf(route) {
  const fields = route.fields.map(({ name, type, description, isRequired }) =>
    definition(
      [h("code", {}, name), h("small", {}, type), isRequired && h("small", { class: "required" }, "required")],
      description,
    ),
  );
  const responses = route.responses.map(([status, meaning]) => definition([h("code", {}, status)], meaning));
  return [
    snippets(exampleOf(route)),
    ...(fields.length > 0 ? [h("h2", {}, `Fields of the body, as ${route.mediaType}`), h("dl", {}, ...fields)] : []),
    h("h2", {}, "Responses"),
    h("dl", {}, ...responses),
  ];
}

/**
 * @param {import("../ui/dom.js").Child[]} term
 * @param {string} meaning In Markdown.
 */
function definition(term, meaning) {
  const text = new Markdown();
  text.show(meaning.replace(/(?<!\n)\n(?!\n)/g, " "));
  return h("div", {}, h("dt", {}, ...term), h("dd", {}, text.element));
}
