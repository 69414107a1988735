// A conversation is a tree. An edit or another try adds a branch, so no message is ever overwritten, by this tab or by
// another.

/** @typedef {import("../settings/fields.js").Settings} Settings */
/** @typedef {{id: string, name: string, arguments: string}} ToolCall */

/**
 * @typedef {object} Message
 * @property {string} id
 * @property {string | null} parent
 * @property {number} created Unix time in milliseconds, and later than its parent's.
 * @property {"user" | "assistant" | "tool"} role
 * @property {string} content
 * @property {string[]} [pictures] Data URLs.
 * @property {boolean} [isForPicture] It asks for a picture or brings one, and the text model does not see it.
 * @property {string} [callId] Of a tool's result.
 * @property {string} [reasoning]
 * @property {ToolCall[]} [calls]
 * @property {Settings} [settings] What a reply was asked with. One that the user wrote has none.
 * @property {import("../server/completion.js").Stats} [stats]
 * @property {string} [finish] The server's `finish_reason`, `stopped` or `error`. Absent while a reply is unfinished.
 * @property {string} [error]
 */

/**
 * @typedef {object} Header
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {string | null} leaf The last message of the branch that is shown.
 * @property {Settings} settings
 */

export function newId() {
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export class Conversation {
  /** @type {Map<string, Message>} */
  messages = new Map();
  /** Stored messages are read when they are first needed. */
  isLoaded = false;
  /**
   * The reply that this tab is receiving.
   * @type {{reply: Message, stop: () => void} | null}
   */
  running = null;

  /** @param {Header} header */
  constructor(header) {
    this.header = header;
  }

  /**
   * The messages that lead to one, and that one.
   * @param {string | null} [id]
   */
  path(id = this.header.leaf) {
    const path = [];
    for (let at = this.messages.get(id ?? ""); at; at = this.messages.get(at.parent ?? "")) path.push(at);
    return path.reverse();
  }

  /** The oldest first. */
  all() {
    return [...this.messages.values()].sort((one, other) => one.created - other.created);
  }

  /** @param {string | null} parent */
  childrenOf(parent) {
    return this.all().filter((message) => message.parent === parent);
  }

  /**
   * The newest message of those that follow from one.
   * @param {Message} message
   */
  newestBelow(message) {
    const below = new Set([message.id]);
    for (const each of this.all()) if (below.has(each.parent ?? "")) below.add(each.id);
    return [...below][below.size - 1];
  }

  /**
   * A message that is not yet part of the conversation.
   * @param {Omit<Message, "id" | "created">} fields
   * @returns {Message}
   */
  compose(fields) {
    return { id: newId(), created: Math.max(Date.now(), (this.all().at(-1)?.created ?? 0) + 1), ...fields };
  }
}
