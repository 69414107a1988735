// Where the next message is written.

import { CHAT, onServerChange, PAINT, SPEAK, server, serves, TRANSCRIBE } from "../server/status.js";
import { h } from "../ui/dom.js";
import { chooseFiles } from "../ui/files.js";
import { iconButton } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { growingTextarea, keepDraft } from "../ui/textarea.js";
import { Attachments } from "./attachments.js";
import { microphoneButton } from "./microphone.js";
import { PICTURE_TYPES } from "./pictures.js";

export class Composer {
  #attachments = new Attachments(() => {
    this.#redraw();
    // The button that removed the last picture is gone.
    if (document.activeElement === document.body) this.focus();
  });
  #text = growingTextarea({ "aria-label": "Message", oninput: () => this.#redraw() }, () => this.#submit());
  #attach = iconButton("picture", "Attach pictures", () =>
    chooseFiles(PICTURE_TYPES.join(), (files) => this.#attachments.add(files)),
  );
  #microphone = microphoneButton((text) => this.append(text));
  #speak = this.#toggle("speaker", "Speak replies");
  #paint = this.#toggle("paint", "Make a picture");
  #send = iconButton("send", "Send", () => this.#submit(), { class: "tool go" });
  #stop = iconButton("stop", "Stop", () => this.actions.stop(), { class: "tool go", hidden: true });

  /** @param {{send: (turn: import("./requests.js").Turn) => void, stop: () => void}} actions `send` may throw. */
  constructor(actions) {
    this.actions = actions;
    const tools = [this.#attach, this.#microphone, this.#speak, this.#paint];
    const bar = h("div", { class: "row" }, ...tools, h("span", { class: "spacer" }), this.#send, this.#stop);
    this.element = h("div", { class: "composer" }, this.#attachments.element, this.#text, bar);
    keepDraft(this.#text, "message");
    this.#text.addEventListener("paste", (event) => {
      // A spreadsheet copies both its text and a picture of it.
      if (!event.clipboardData?.getData("text/plain")) this.takeFiles(event, event.clipboardData);
    });
    onServerChange(() => this.#redraw());
  }

  get isSpoken() {
    return serves(SPEAK) && this.#speak.ariaPressed === "true";
  }

  get #isForPicture() {
    return serves(PAINT) && (this.#paint.ariaPressed === "true" || !serves(CHAT));
  }

  /** A request for a picture takes none. */
  get #hasPictures() {
    return this.#attachments.pictures.length > 0 && !this.#isForPicture;
  }

  /** @param {boolean} isBusy */
  set isBusy(isBusy) {
    if (this.#send.hidden === isBusy) return;
    const hadFocus = document.activeElement === this.#stop;
    this.#send.hidden = isBusy;
    this.#stop.hidden = !isBusy;
    if (hadFocus) this.focus();
  }

  /** Not on a phone, where the keyboard would cover the conversation. */
  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#text.focus();
  }

  /** @param {string} text It goes after what the user has typed. */
  append(text) {
    this.#write(this.#text.value ? `${this.#text.value} ${text}` : text);
  }

  /** @param {string} text */
  #write(text) {
    this.#text.value = text;
    this.#text.dispatchEvent(new Event("input"));
    this.focus();
  }

  /**
   * @param {Event} event A paste or a drop.
   * @param {DataTransfer | null} transfer
   */
  takeFiles(event, transfer) {
    if (!transfer?.files.length) return;
    event.preventDefault();
    if (this.#attach.hidden) notifyError("Pictures can be sent only to a model that reads them, such as SmolVLM.");
    else this.#attachments.add([...transfer.files]);
  }

  #submit() {
    if (this.#send.hidden || this.#send.disabled) return;
    const content = this.#text.value;
    const isForPicture = this.#isForPicture || undefined;
    const pictures = this.#hasPictures ? this.#attachments.pictures : undefined;
    try {
      this.actions.send({ role: "user", content, pictures, isForPicture });
    } catch (error) {
      return notifyError(error);
    }
    if (pictures) this.#attachments.set([]);
    this.#write("");
  }

  /**
   * @param {import("../ui/icons.js").IconName} name
   * @param {string} label
   */
  #toggle(name, label) {
    const button = iconButton(name, label, () => {
      button.ariaPressed = String(button.ariaPressed !== "true");
      this.#redraw();
    });
    button.ariaPressed = "false";
    return button;
  }

  #redraw() {
    const isForPicture = this.#isForPicture;
    this.#attach.hidden = !server.info?.text?.takes_pictures || isForPicture;
    this.#attachments.element.hidden = !this.#hasPictures;
    this.#microphone.hidden = !serves(TRANSCRIBE);
    this.#speak.hidden = !serves(SPEAK) || !serves(CHAT);
    this.#paint.hidden = !serves(PAINT) || !serves(CHAT);
    this.#text.placeholder = isForPicture ? "Describe a picture" : "Write a message";
    this.#send.disabled = !this.#text.value.trim() && !this.#hasPictures;
  }
}
