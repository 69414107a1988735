// The list of conversations.

import { ask, isWide, panel } from "../ui/dialogs.js";
import { fill, h } from "../ui/dom.js";
import { chooseFiles } from "../ui/files.js";
import { button, iconButton } from "../ui/icons.js";
import { notify, notifyError } from "../ui/notices.js";
import { exportConversations, importConversations } from "./archive.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */

export class Sidebar {
  #list = h("ul", { class: "conversations" });
  #search = h("input", { type: "search", placeholder: "Search titles", "aria-label": "Search titles" });
  #exportAll = button("Export all", () => this.#export(this.library.list()), "download");
  #drawn = "";

  /** @param {import("./library.js").Library} library */
  constructor(library) {
    this.library = library;
    const take = (/** @type {File[]} */ files) => {
      this.#uncover();
      importConversations(library, files).then(notify, notifyError);
    };
    const importFiles = button("Import", () => chooseFiles(".json,application/json", take), "upload");
    const footer = h("footer", { class: "row" }, importFiles, this.#exportAll);
    this.panel = panel("Conversations", "left", "sidebar", this.#search, this.#list, footer);
    this.panel.element.open = isWide.matches;
    this.#search.addEventListener("input", () => library.onChange());
  }

  /** @param {Conversation} current */
  draw(current) {
    const all = this.library.list();
    const sought = this.#search.value.trim().toLowerCase();
    const shown = all.filter(({ header }) => header.title.toLowerCase().includes(sought));
    const state = JSON.stringify([all.length, current.header.id, shown.map(({ header }) => [header.id, header.title])]);
    if (state === this.#drawn) return;
    this.#drawn = state;
    this.#exportAll.disabled = all.length === 0;
    const none = all.length > 0 ? "No title matches." : "Conversations are kept here, in this browser alone.";
    const items = shown.map((conversation) => this.#item(conversation, conversation === current));
    fill(this.#list, ...items, items.length === 0 && h("li", { class: "none" }, none));
  }

  /**
   * @param {Conversation} conversation
   * @param {boolean} isCurrent
   */
  #item(conversation, isCurrent) {
    const { id, title } = conversation.header;
    const link = { href: `#/chat/${id}`, title, "aria-current": isCurrent && "true", onclick: () => this.#uncover() };
    const tools = [
      iconButton("edit", "Rename", () => this.#rename(conversation)),
      iconButton("download", "Export", () => this.#export([conversation])),
      iconButton("trash", "Delete", () => this.#delete(conversation)),
    ];
    return h("li", {}, h("a", link, title.trim() || "Untitled"), h("span", { class: "tools" }, ...tools));
  }

  /** On a narrow screen, the list covers the conversation. */
  #uncover() {
    if (!isWide.matches) this.panel.element.close();
  }

  /** @param {Conversation[]} conversations */
  #export(conversations) {
    exportConversations(this.library, conversations).catch(notifyError);
  }

  /** @param {Conversation} conversation */
  #rename(conversation) {
    const title = h("input", { value: conversation.header.title, required: true, pattern: ".*\\S.*" });
    const field = h("label", { class: "field" }, h("span", {}, "Title"), title);
    ask("Rename the conversation", [field], "Rename", () => this.library.save(conversation, { title: title.value }));
    title.select();
  }

  /** @param {Conversation} conversation */
  #delete(conversation) {
    const warning = h("p", {}, `“${conversation.header.title}” will be deleted from this browser, for good.`);
    ask("Delete the conversation", [warning], "Delete", () => this.library.remove(conversation).catch(notifyError));
  }
}
