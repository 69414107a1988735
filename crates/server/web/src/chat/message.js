// One message of the transcript.

import { Markdown } from "../markdown/view.js";
import { describeStats } from "../server/completion.js";
import { SPEAK, serves } from "../server/status.js";
import { copy } from "../ui/clipboard.js";
import { fill, h } from "../ui/dom.js";
import { duration } from "../ui/format.js";
import { button, iconButton } from "../ui/icons.js";
import { draftOf, forgetDraft, growingTextarea, isForInputMethod, keepDraft } from "../ui/textarea.js";
import { thumbnail } from "./pictures.js";
import { speaker } from "./speaker.js";

/** @typedef {import("./conversation.js").Message} Message */

/**
 * @typedef {object} Actions
 * @property {(message: Message, text: string) => boolean} edit It says whether the edit was taken.
 * @property {(message: Message) => void} regenerate
 * @property {(message: Message) => void} choose Shows the branch that has the message.
 * @property {(message: Message) => void} inspect
 * @property {(message: Message) => void} showRequest
 * @property {(message: Message, results: string[]) => void} answerCalls
 */

/**
 * @typedef {object} Place
 * @property {Message[]} versions The message and its siblings.
 * @property {boolean} isRunning It is arriving.
 * @property {boolean} isBusy Some reply of the conversation is.
 */

const AUTHORS = { user: "You", assistant: "Reply", tool: "Tool result" };

/** @type {Map<string | undefined, string>} */
const ENDINGS = new Map([
  [undefined, "This reply is unfinished. Unless another tab is receiving it, regenerate it."],
  ["stopped", "Stopped."],
  [
    "length",
    "Cut off at the token limit. Raise Max tokens in Settings, or start a new conversation if the context is full.",
  ],
  ["abort", "The server ended this reply early, to pause or to sleep. Regenerate it once the server is ready."],
]);

export class MessageView {
  #text = new Markdown();
  #thoughts = new Markdown();
  #summary = h("summary", {});
  #reasoning = h("details", { class: "reasoning" }, this.#summary, this.#thoughts.element);
  #pictures = h("div", { class: "pictures" });
  /** @type {Markdown[]} */
  #arguments = [];
  #calls = h("div", { class: "calls" });
  #body = h("div", { class: "body" });
  #ending = h("div", {});
  #tools = h("div", { class: "tools" });
  #stats = h("div", { class: "stats" });
  #footer = h("footer", {}, this.#tools, this.#stats);
  /** @type {Record<string, unknown[]>} */
  #drawn = {};

  /**
   * @param {Message} message
   * @param {Actions} actions
   */
  constructor(message, actions) {
    this.message = message;
    this.actions = actions;
    const { role, content } = message;
    if (role === "assistant") this.#body.append(this.#reasoning, this.#text.element, this.#calls);
    else if (content || role === "tool") this.#body.append(h("div", { class: "plain", dir: "auto" }, content));
    const parts = [this.#pictures, this.#body, this.#ending, this.#footer];
    this.element = h(
      "article",
      { class: `message ${role === "tool" ? "from-tool" : role}`, "aria-label": AUTHORS[role] },
      ...parts,
    );
    this.#reasoning.addEventListener("toggle", () => this.#drawThoughts());
    if (draftOf(message.id)) this.#edit();
  }

  /**
   * @param {Message} message
   * @param {Place} place
   */
  update(message, place) {
    this.message = message;
    const { role, content, reasoning, calls = [], pictures = [], finish, settings, stats } = message;
    const { versions, isRunning, isBusy } = place;
    this.#whenChanged("pictures", [pictures.length], () => {
      const alt = role === "user" ? "Attached picture" : "Generated picture";
      fill(this.#pictures, ...pictures.map((url) => thumbnail(url, alt)));
    });
    const isSpeaking = speaker.speaking === message.id;
    this.#whenChanged("tools", [versions.length, isBusy, finish, isSpeaking, serves(SPEAK)], () => {
      fill(this.#tools, ...(isRunning ? [] : this.#toolsFor(place, isSpeaking)));
    });
    if (role !== "assistant") return;

    this.#whenChanged("text", [content, settings?.schema], () => {
      if (settings?.schema?.trim() && content) this.#text.showCode(content, "json");
      else this.#text.show(content);
    });
    const isThinking = isRunning && !content && calls.length === 0;
    this.#whenChanged("reasoning", [reasoning, isThinking], () => {
      this.#reasoning.hidden = !reasoning?.trim();
      this.#summary.textContent = isThinking ? "Thinking…" : "Reasoning";
      this.#drawThoughts();
    });
    this.#whenChanged("calls", [calls.length, calls.at(-1)?.arguments], () => this.#drawCalls());
    this.#whenChanged("ending", [finish, isRunning, isBusy, message.error], () => {
      this.element.ariaBusy = String(isRunning);
      this.element.classList.toggle("waiting", isRunning);
      fill(this.#ending, !isRunning && this.#endingOf(message, isBusy));
    });
    this.#whenChanged("stats", [stats?.tokens, isRunning], () => {
      const figures = message.isForPicture && stats ? [`made in ${duration(stats.firstToken)}`] : describeStats(stats);
      fill(this.#stats, ...(settings ? figures : ["Edited"]).map((figure) => h("span", {}, figure)));
      this.#stats.title = settings ? `${settings.model}, seed ${settings.seed}` : "";
    });
  }

  /**
   * @param {string} part
   * @param {unknown[]} inputs All that it depends on.
   * @param {() => void} draw
   */
  #whenChanged(part, inputs, draw) {
    if (this.#drawn[part]?.every((input, index) => input === inputs[index])) return;
    this.#drawn[part] = inputs;
    draw();
  }

  #drawThoughts() {
    if (this.#reasoning.open) this.#thoughts.show(this.message.reasoning ?? "");
  }

  #drawCalls() {
    this.message.calls?.forEach((call, index) => {
      if (!this.#arguments[index]) {
        this.#arguments[index] = new Markdown();
        const title = h("div", { class: "title" }, "Calls ", h("code", {}, call.name));
        this.#calls.append(h("div", { class: "call" }, title, this.#arguments[index].element));
      }
      this.#arguments[index].showCode(call.arguments, "json");
    });
  }

  /**
   * @param {Message} message
   * @param {boolean} isBusy
   */
  #endingOf(message, isBusy) {
    if (!message.error) return ENDINGS.has(message.finish) && h("p", { class: "ending" }, ENDINGS.get(message.finish));
    const retry = !isBusy && button("Try again", () => this.actions.regenerate(this.message), "repeat");
    return h("div", { class: "problem", role: "alert" }, h("span", {}, message.error), retry);
  }

  /**
   * @param {Place} place
   * @param {boolean} isSpeaking
   */
  #toolsFor({ versions, isBusy }, isSpeaking) {
    const { message, actions } = this;
    const index = versions.indexOf(message);
    const step = (/** @type {"left" | "right"} */ side, /** @type {string} */ label, /** @type {Message} */ other) =>
      iconButton(side, label, () => actions.choose(other), { disabled: isBusy || !other });
    const switcher = [
      step("left", "Previous version", versions[index - 1]),
      h("span", { class: "version" }, `${index + 1}/${versions.length}`),
      step("right", "Next version", versions[index + 1]),
    ];
    const read = () => (isSpeaking ? speaker.stop() : speaker.read(message.id, this.#spokenText()));
    const hasText = message.content !== "";
    const wasAsked = message.settings !== undefined;
    const idle = { disabled: isBusy };
    return [
      ...(versions.length > 1 ? switcher : []),
      hasText && iconButton("copy", "Copy text", () => copy(this.message.content)),
      hasText && serves(SPEAK) && iconButton("speaker", "Read aloud", read, { "aria-pressed": String(isSpeaking) }),
      hasText && !message.calls && message.role !== "tool" && iconButton("edit", "Edit", () => this.#edit(), idle),
      message.role === "assistant" && iconButton("repeat", "Regenerate", () => actions.regenerate(message), idle),
      wasAsked && !message.isForPicture && iconButton("inspect", "Inspect tokens", () => actions.inspect(message)),
      wasAsked && iconButton("code", "Request as code", () => actions.showRequest(this.message)),
    ];
  }

  /** As it is shown, without Markdown's marks or blocks of code. */
  #spokenText() {
    const blocks = this.#text.element.querySelectorAll("p, h3, h4, h5, h6, th, td");
    return Array.from(blocks, (block) => block.textContent).join("\n") || this.message.content;
  }

  #edit() {
    const close = () => {
      forgetDraft(this.message.id);
      editor.replaceWith(this.#body);
      this.#footer.hidden = false;
      /** @type {HTMLElement | null} */ (this.#tools.querySelector("[aria-label=Edit]"))?.focus();
    };
    const accept = () => field.value.trim() && this.actions.edit(this.message, field.value) && close();
    const field = growingTextarea({ "aria-label": "Edited message" }, accept);
    const save = button(this.message.role === "user" ? "Save and send" : "Save", accept);
    save.classList.add("primary");
    const onkeydown = (/** @type {KeyboardEvent} */ event) =>
      event.key === "Escape" && !isForInputMethod(event) && close();
    const buttons = h("div", { class: "row end" }, button("Cancel", close), save);
    const editor = h("div", { class: "composer editor", onkeydown }, field, buttons);
    field.value = this.message.content;
    keepDraft(field, this.message.id);
    this.#body.replaceWith(editor);
    this.#footer.hidden = true;
    field.focus();
  }
}
