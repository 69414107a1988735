// Puts the page together, and shows the view that the address names: #/chat/ID, #/inspect, #/engine or #/api.

import { chatView } from "./chat/view.js";
import { engineView } from "./engine/view.js";
import { inspectView } from "./inspect/view.js";
import { referenceView } from "./reference/view.js";
import { watchServer } from "./server/status.js";
import { statusBadge, statusBanner } from "./server/status-view.js";
import { h } from "./ui/dom.js";
import { icon } from "./ui/icons.js";
import { notices } from "./ui/notices.js";
import { themeButton } from "./ui/theme.js";

/** @typedef {{element: HTMLElement, show?: (argument: string) => void}} View */

const inspect = inspectView();
const chat = chatView((example) => {
  location.hash = "#/inspect";
  inspect.load(example);
});

/** @type {{name: string, title: string, view: View}[]} */
const pages = [
  { name: "chat", title: "Chat", view: chat },
  { name: "inspect", title: "Inspect", view: inspect },
  { name: "engine", title: "Engine", view: engineView() },
  { name: "api", title: "API", view: referenceView() },
];
const tabs = pages.map(({ name, title }) => h("a", { href: `#/${name}` }, title));

function route() {
  const [, name, argument = ""] = location.hash.split("/");
  const current = pages.find((page) => page.name === name) ?? pages[0];
  pages.forEach((page, index) => {
    page.view.element.hidden = page !== current;
    tabs[index].ariaCurrent = page === current ? "page" : null;
  });
  document.title = `${current.title} · tokmill`;
  current.view.show?.(argument);
}

document.body.append(
  h(
    "header",
    { class: "top" },
    h("span", { class: "brand" }, icon("logo"), h("span", {}, "tokmill")),
    h("nav", { "aria-label": "Views" }, ...tabs),
    statusBadge(),
    themeButton(),
  ),
  statusBanner(),
  h("main", {}, ...pages.map((page) => page.view.element)),
  notices,
);
addEventListener("hashchange", route);
route();
watchServer();
