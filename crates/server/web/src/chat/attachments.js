// The pictures of the message that is being written. They survive a reload.

import { fill, h } from "../ui/dom.js";
import { iconButton } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { recall, remember } from "../ui/preferences.js";
import { newId } from "./conversation.js";
import { readUnsentPictures, writeUnsentPictures } from "./database.js";
import { storageProblem } from "./library.js";
import { readPicture, thumbnail } from "./pictures.js";

export class Attachments {
  /** @type {string[]} */
  pictures = [];
  element = h("div", { class: "tray" });
  /** The key of this tab's pictures in the database. They are too large for `sessionStorage`. */
  #draft = recall("draft-id", "sessionStorage") || newId();

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    remember("draft-id", this.#draft, "sessionStorage");
    // The library reports a database that does not open.
    readUnsentPictures(this.#draft).then((stored) => this.#show([...stored, ...this.pictures]), console.warn);
  }

  /** @param {File[]} files */
  async add(files) {
    for (const file of files) await readPicture(file).then((url) => this.set([...this.pictures, url]), notifyError);
  }

  /** @param {string[]} pictures */
  set(pictures) {
    this.#show(pictures);
    writeUnsentPictures(this.#draft, pictures).catch((error) => {
      if (pictures.length > 0) notifyError(`A reload would lose the attached pictures. ${storageProblem(error)}`);
    });
  }

  /** @param {string[]} pictures */
  #show(pictures) {
    this.pictures = pictures;
    const items = pictures.map((url, index) => {
      const remove = iconButton("close", `Remove picture ${index + 1}`, () => this.set(pictures.toSpliced(index, 1)));
      return h("div", {}, thumbnail(url, `Picture ${index + 1}`), remove);
    });
    fill(this.element, ...items);
    this.onChange();
  }
}
