// The conversations in memory, kept in step with the database and with other tabs.

import { messageOf } from "../ui/format.js";
import { scoped } from "../ui/preferences.js";
import { Conversation } from "./conversation.js";
import { erase, readHeaders, readMessages, write } from "./database.js";

/** @typedef {import("./conversation.js").Header} Header */
/** @typedef {import("./conversation.js").Message} Message */
/** @typedef {import("./database.js").Change} Change */

export class Library {
  /** @type {Map<string, Conversation>} */
  conversations = new Map();
  /** Why the browser does not store them, if it does not. */
  problem = "";
  /**
   * What failed to be written. It is tried again with each later change.
   * @type {Map<string, Change>}
   */
  #unsaved = new Map();
  #otherTabs = new BroadcastChannel(scoped("conversations"));

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    this.#otherTabs.onmessage = ({ data }) => {
      if (data.erased) this.#drop(data.erased);
      else data.changes.forEach(this.#apply, this);
      onChange();
    };
    addEventListener("beforeunload", (event) => this.#unsaved.size > 0 && event.preventDefault());
    this.ready = readHeaders().then(
      (headers) => {
        for (const header of headers) this.#apply({ header, fields: {}, messages: [] });
        onChange();
      },
      (error) => this.#fail(error),
    );
  }

  /** The most recent first. */
  list() {
    return [...this.conversations.values()].sort((one, other) => other.header.updated - one.header.updated);
  }

  /** @param {Conversation} conversation */
  async load(conversation) {
    if (conversation.isLoaded) return conversation;
    for (const message of await readMessages(conversation.header.id)) {
      if (!conversation.messages.has(message.id)) conversation.messages.set(message.id, message);
    }
    conversation.isLoaded = true;
    return conversation;
  }

  /**
   * Changes a conversation at once, and stores the change. It never fails, but may set `problem`.
   * @param {Conversation} conversation
   * @param {Partial<Header>} fields
   * @param {Message[]} messages New or changed.
   */
  async save(conversation, fields, ...messages) {
    const { header } = conversation;
    Object.assign(header, fields);
    for (const message of messages) conversation.messages.set(message.id, message);
    // An empty conversation is not worth keeping, and one that was deleted stays so.
    if (conversation.messages.size > 0) this.conversations.set(header.id, conversation);
    this.onChange();
    if (!this.conversations.has(header.id)) return;
    this.#postpone({ header, fields, messages });
    await this.flush();
  }

  /** Writes what is unsaved. */
  async flush() {
    const changes = [...this.#unsaved.values()];
    this.#unsaved.clear();
    try {
      await this.#write(changes);
      if (this.#unsaved.size > 0 || !this.problem) return;
      this.problem = "";
      this.onChange();
    } catch (error) {
      for (const change of changes) if (this.conversations.has(change.header.id)) this.#postpone(change);
      this.#fail(error);
    }
  }

  /**
   * Stores the changes first, so that nothing changes if that fails.
   * @param {Change[]} changes
   */
  async add(changes) {
    await this.#write(changes);
    changes.forEach(this.#apply, this);
    this.onChange();
  }

  /** @param {Conversation} conversation */
  async remove({ header: { id } }) {
    this.#drop(id);
    this.onChange();
    await erase(id);
    this.#otherTabs.postMessage({ erased: id });
    await this.flush();
  }

  /** @param {Change[]} changes */
  async #write(changes) {
    await write(changes);
    this.#otherTabs.postMessage({ changes });
  }

  /** @param {Change} change */
  #postpone({ header, fields, messages }) {
    const earlier = this.#unsaved.get(header.id);
    const names = Object.keys({ ...earlier?.fields, ...fields });
    this.#unsaved.set(header.id, {
      header,
      fields: Object.fromEntries(Object.entries(header).filter(([name]) => names.includes(name))),
      messages: [...new Set([...(earlier?.messages ?? []), ...messages])],
    });
  }

  /** @param {Change} change One that is already stored. */
  #apply({ header, fields, messages }) {
    const conversation = this.conversations.get(header.id) ?? new Conversation(header);
    this.conversations.set(header.id, conversation);
    Object.assign(conversation.header, fields, conversation.running && { leaf: conversation.header.leaf });
    for (const message of messages) conversation.messages.set(message.id, message);
  }

  /** @param {string} id */
  #drop(id) {
    const conversation = this.conversations.get(id);
    conversation?.messages.clear();
    conversation?.running?.stop();
    this.conversations.delete(id);
    this.#unsaved.delete(id);
  }

  /** @param {unknown} error */
  #fail(error) {
    this.problem = storageProblem(error);
    this.onChange();
  }
}

/** @param {unknown} error */
export function storageProblem(error) {
  const name = error instanceof DOMException ? error.name : "";
  if (name === "QuotaExceededError") return "The browser's storage is full. Delete a conversation to make room.";
  if (name === "VersionError") return "A later release of tokmill stored the conversations here. Upgrade to open them.";
  return `The browser does not let this page store conversations: ${messageOf(error)}`;
}
