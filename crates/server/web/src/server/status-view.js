// The server's state at the top of the page, and the form for its key.

import { ask } from "../ui/dialogs.js";
import { fill, h } from "../ui/dom.js";
import { button, iconButton } from "../ui/icons.js";
import { ASLEEP, GONE, hasKey, NEEDS_KEY, setKey } from "./client.js";
import { checkServer, onServerChange, server } from "./status.js";

const LABELS = {
  connecting: "Connecting",
  running: "Ready",
  paused: "Paused",
  asleep: "Asleep",
  locked: "Needs a key",
  gone: "No answer",
  refusing: "Refused",
};
const WRONG_KEY = "The server does not accept that API key.";

export function statusBadge() {
  const label = h("span", {});
  const badge = h("span", { class: "badge", role: "status" }, label);
  const changeKey = iconButton("key", "Change or forget the API key", askForKey);
  onServerChange(() => {
    badge.dataset.state = server.state;
    label.textContent = LABELS[server.state];
    changeKey.hidden = !hasKey();
  });
  return h("span", { class: "status" }, badge, changeKey);
}

export function statusBanner() {
  const banner = h("div", { class: "banner", role: "alert" });
  onServerChange(() => {
    const advice = {
      connecting: "",
      running: "",
      paused: "The engine is paused, so requests wait. Send it POST /resume to go on.",
      asleep: ASLEEP,
      locked: NEEDS_KEY,
      gone: `${GONE} This page reconnects by itself.`,
      refusing: server.refusal,
    }[server.state];
    banner.hidden = !advice;
    fill(banner, h("span", {}, advice), server.state === "locked" && button("Enter the key", askForKey));
    if (server.state === "locked") askForKey();
  });
  return banner;
}

function askForKey() {
  if (document.querySelector("dialog[open] input[type=password]")) return;
  // A header can hold no control character.
  const key = h("input", { type: "password", autocomplete: "off", pattern: "\\P{Cc}*" });
  const isKept = h("input", { type: "checkbox" });
  const hint = hasKey() ? "Leave it empty to forget the key." : "The server's --api-key, or its TOKMILL_API_KEY.";
  const content = [
    server.state === "locked" && hasKey() && h("p", { class: "problem", role: "alert" }, WRONG_KEY),
    h("label", { class: "field" }, h("span", {}, "Key"), key),
    h("small", {}, hint),
    h("label", { class: "check" }, isKept, "Keep it in this browser"),
  ];
  ask("API key", content, "Connect", async () => {
    setKey(key.value, isKept.checked);
    await checkServer();
    if (server.state === "locked" && hasKey()) askForKey();
  });
}
