// Where the next message is written.

import { CHAT, onServerChange, PAINT, SPEAK, server, serves, TRANSCRIBE } from "../server/status.js";
import { fill, h } from "../ui/dom.js";
import { chooseFiles } from "../ui/files.js";
import { iconButton } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { recall, remember } from "../ui/preferences.js";
import { growingTextarea } from "../ui/textarea.js";
import { microphoneButton } from "./microphone.js";
import { PICTURE_TYPES, readPicture, thumbnail } from "./pictures.js";

export class Composer {
  /** @type {string[]} */
  #pictures = [];
  #tray = h("div", { class: "tray" });
  #text = growingTextarea({ "aria-label": "Message", oninput: () => this.#redraw() }, () => this.#submit());
  #attach = iconButton("picture", "Attach pictures", () => chooseFiles(PICTURE_TYPES.join(), (it) => this.#add(it)));
  #microphone = microphoneButton((text) => this.write(`${this.#text.value} ${text}`.trimStart()));
  #speak = this.#toggle("speaker", "Speak replies");
  #paint = this.#toggle("paint", "Make a picture");
  #send = iconButton("send", "Send", () => this.#submit(), { class: "tool go" });
  #stop = iconButton("stop", "Stop", () => this.actions.stop(), { class: "tool go", hidden: true });

  /** @param {{send: (turn: import("./requests.js").Turn) => void, stop: () => void}} actions `send` may throw. */
  constructor(actions) {
    this.actions = actions;
    const tools = [this.#attach, this.#microphone, this.#speak, this.#paint];
    const bar = h("div", { class: "row" }, ...tools, h("span", { class: "spacer" }), this.#send, this.#stop);
    this.element = h("div", { class: "composer" }, this.#tray, this.#text, bar);
    this.#text.value = recall("draft", "sessionStorage");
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

  /** @param {string} text */
  write(text) {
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
    else this.#add([...transfer.files]);
  }

  /** @param {File[]} files */
  async #add(files) {
    for (const file of files) await readPicture(file).then((url) => this.#pictures.push(url), notifyError);
    this.#drawTray();
  }

  #submit() {
    if (this.#send.hidden || this.#send.disabled) return;
    const [content, isForPicture] = [this.#text.value, this.#isForPicture || undefined];
    const pictures = this.#pictures.length > 0 && !isForPicture ? this.#pictures : undefined;
    try {
      this.actions.send({ role: "user", content, pictures, isForPicture });
    } catch (error) {
      return notifyError(error);
    }
    if (pictures) this.#pictures = [];
    this.write("");
    this.#drawTray();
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

  #drawTray() {
    const item = (/** @type {string} */ url, /** @type {number} */ index) => {
      const remove = iconButton("close", `Remove picture ${index + 1}`, () => {
        this.#pictures.splice(index, 1);
        this.#drawTray();
        this.focus();
      });
      return h("div", {}, thumbnail(url, `Picture ${index + 1}`), remove);
    };
    fill(this.#tray, ...this.#pictures.map(item));
    this.#redraw();
  }

  #redraw() {
    const isForPicture = this.#isForPicture;
    this.#attach.hidden = !server.info?.text?.takes_pictures || isForPicture;
    this.#tray.hidden = this.#pictures.length === 0 || isForPicture;
    this.#microphone.hidden = !serves(TRANSCRIBE);
    this.#speak.hidden = !serves(SPEAK) || !serves(CHAT);
    this.#paint.hidden = !serves(PAINT) || !serves(CHAT);
    this.#text.placeholder = isForPicture ? "Describe a picture" : "Write a message";
    this.#send.disabled = !this.#text.value.trim() && Boolean(this.#tray.hidden);
    remember("draft", this.#text.value, "sessionStorage");
  }
}
