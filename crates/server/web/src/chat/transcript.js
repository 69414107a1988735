// The branch of a conversation that is shown. It follows a growing reply until the user scrolls up.

import { fill, h } from "../ui/dom.js";
import { iconButton, submitButton } from "../ui/icons.js";
import { keepDraft } from "../ui/textarea.js";
import { MessageView } from "./message.js";
import { wholeCalls } from "./requests.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./conversation.js").Message} Message */

/** This near to the end counts as being there. */
const SLACK_PX = 24;

export class Transcript {
  /** @type {MessageView[]} */
  #views = [];
  #list = h("div", { class: "messages" });
  #results = h("div", {});
  /** @type {Conversation | undefined} */
  #shown;
  /**
   * The reply whose calls `#results` asks about.
   * @type {Message | undefined}
   */
  #asked;
  #follows = true;
  #toEnd = iconButton("down", "Go to the end", () => this.follow(), { class: "tool to-end", hidden: true });

  /**
   * @param {import("./message.js").Actions} actions
   * @param {HTMLElement} welcome What an empty conversation shows.
   */
  constructor(actions, welcome) {
    this.actions = actions;
    this.welcome = welcome;
    const column = h("div", { class: "column" }, welcome, this.#list, this.#results);
    this.scroller = h("div", { class: "scroller", role: "region", "aria-label": "Conversation", tabindex: 0 }, column);
    this.element = h("div", { class: "transcript" }, this.scroller, this.#toEnd);

    let lastTop = 0;
    this.scroller.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      const below = scrollHeight - scrollTop - clientHeight;
      this.#follows = scrollTop < lastTop ? below < 1 : this.#follows || below < SLACK_PX;
      this.#toEnd.hidden = this.#follows;
      lastTop = scrollTop;
    });
    const resizes = new ResizeObserver(() => this.#follows && this.follow());
    resizes.observe(column);
    resizes.observe(this.scroller);
    // What the user unfolds or edits must stay in sight.
    column.addEventListener("click", ({ target }) => {
      if (target instanceof Element && target.closest("summary, [aria-label=Edit]")) this.#follows = false;
    });
  }

  follow() {
    this.#follows = true;
    this.scroller.scrollTop = this.scroller.scrollHeight;
  }

  /** @param {Conversation} conversation */
  draw(conversation) {
    const path = conversation.path();
    const children = Map.groupBy(conversation.all(), (message) => message.parent);
    const { running } = conversation;
    const focused = document.activeElement;
    // An imported copy has the same ids as its original.
    const isOther = conversation !== this.#shown;
    this.#shown = conversation;
    const changed = this.#views.findIndex((view, index) => isOther || view.message.id !== path[index]?.id);
    const removed = changed >= 0 ? this.#views.splice(changed) : [];
    for (const view of removed) view.element.remove();
    path.forEach((message, index) => {
      if (!this.#views[index]) {
        this.#views[index] = new MessageView(message, this.actions);
        this.#list.append(this.#views[index].element);
      }
      const versions = children.get(message.parent) ?? [];
      this.#views[index].update(message, { versions, isRunning: running?.reply === message, isBusy: running !== null });
    });
    this.welcome.hidden = path.length > 0;
    this.#drawResults(running ? undefined : path.at(-1));
    if (focused && !focused.isConnected && document.activeElement === document.body) this.#refocus(changed);
  }

  /**
   * Keeps the keyboard's place when the message that had the focus gives way to another version.
   * @param {number} index
   */
  #refocus(index) {
    /** @type {HTMLElement | null | undefined} */
    const tool = this.#views[index]?.element.querySelector(".tools button:enabled");
    (tool ?? this.scroller).focus({ preventScroll: true });
  }

  /** @param {Message | undefined} last */
  #drawResults(last) {
    const calls = last ? wholeCalls(last) : [];
    const asked = last && calls.length > 0 ? last : undefined;
    if (asked === this.#asked) return;
    this.#asked = asked;
    if (!last || !asked) return fill(this.#results);
    const fields = calls.map((call) => keepDraft(h("textarea", { class: "json", rows: 2 }), call.id));
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      const results = fields.map((field) => field.value);
      this.actions.answerCalls(last, results);
    };
    const labels = calls.map((call, index) =>
      h("label", { class: "field" }, h("span", {}, `Result of ${call.name}`), fields[index]),
    );
    const submit = h("div", { class: "row end" }, submitButton("Send results"));
    fill(this.#results, h("form", { class: "card stack results", onsubmit }, ...labels, submit));
  }
}
