// What an empty conversation shows.

import { CHAT, namesAt, onServerChange, PAINT, SPEAK, server, serves, TRANSCRIBE } from "../server/status.js";
import { fill, h } from "../ui/dom.js";
import { count } from "../ui/format.js";
import { button, icon } from "../ui/icons.js";

const OPENERS = [
  "Explain how a windmill works",
  "Write a Python function that tests for a prime",
  "Compare three planets in a table",
];

/** @param {(text: string) => void} write */
export function welcome(write) {
  const element = h("div", { class: "welcome" });
  onServerChange(() => {
    const { text, models = [] } = server.info ?? {};
    const name = namesAt(CHAT)[0] ?? models[0]?.names[0] ?? "tokmill";
    const openers = serves(CHAT) ? OPENERS.map((opener) => button(opener, () => write(opener))) : [];
    fill(
      element,
      icon("logo"),
      h("h1", {}, name.split("/").findLast(Boolean)),
      h("p", {}, text ? `${count(text.max_model_len)} tokens of context, on ${text.device}` : withoutText()),
      h("div", { class: "openers" }, ...openers),
    );
  });
  return element;
}

function withoutText() {
  if (!server.info) return "";
  if (serves(PAINT)) return "Describe a picture to make it.";
  if (serves(TRANSCRIBE)) return "Press the microphone to have your speech written down.";
  if (serves(SPEAK)) return "Write a message to hear it spoken.";
  return "This server has no model that chats. The API page lists what it does.";
}
