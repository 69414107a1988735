// Conversations in IndexedDB: a record for each header, one for each message, and one for each tab's unsent pictures.

import { scoped } from "../ui/preferences.js";

/** @typedef {import("./conversation.js").Header} Header */
/** @typedef {import("./conversation.js").Message} Message */

/**
 * What has changed in one conversation.
 * @typedef {{header: Header, fields: Partial<Header>, messages: Message[]}} Change
 */

/** Of the records' format. A later one converts them in `onupgradeneeded`. */
const VERSION = 1;

/** A tab that is closed cannot delete its unsent pictures, so they expire. */
const UNSENT_LIFETIME_MS = 7 * 24 * 60 * 60 * 1000;

/** @type {Promise<IDBDatabase> | undefined} */
let opened;

function open() {
  const request = indexedDB.open(scoped("conversations"), VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("headers", { keyPath: "id" });
    // Its keys are [conversation, message].
    request.result.createObjectStore("messages");
    request.result.createObjectStore("unsent").createIndex("saved", "saved");
  };
  return resultOf(request).then((database) => {
    // A tab with a later release must not wait for this one.
    database.onversionchange = () => database.close();
    return database;
  });
}

/**
 * @template Result
 * @param {IDBRequest<Result>} request
 * @returns {Promise<Result>}
 */
function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @param {IDBTransactionMode} mode */
async function begin(mode) {
  opened ??= open();
  const names = ["headers", "messages", "unsent"];
  const transaction = (await opened).transaction(names, mode);
  const [headers, messages, unsent] = names.map((name) => transaction.objectStore(name));
  return { transaction, headers, messages, unsent };
}

/** @param {IDBTransaction} transaction */
function completion(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
}

/** @param {string} id */
function keysOf(id) {
  return IDBKeyRange.bound([id], [id, []]);
}

/** @returns {Promise<Header[]>} */
export async function readHeaders() {
  return resultOf((await begin("readonly")).headers.getAll());
}

/**
 * @param {string} id
 * @returns {Promise<Message[]>}
 */
export async function readMessages(id) {
  return resultOf((await begin("readonly")).messages.getAll(keysOf(id)));
}

/**
 * Writes all of the changes or none. The other fields of a header stay as another tab may have left them.
 * @param {Change[]} changes
 */
export async function write(changes) {
  const { transaction, headers, messages } = await begin("readwrite");
  for (const change of changes) {
    for (const message of change.messages) messages.put(message, [change.header.id, message.id]);
  }
  const withFields = changes.filter((change) => Object.keys(change.fields).length > 0);
  for (const { header, fields } of withFields) {
    const stored = headers.get(header.id);
    stored.onsuccess = () => headers.put({ ...(stored.result ?? header), ...fields });
  }
  // Then it completes even if the tab is closing.
  if (withFields.length === 0) transaction.commit();
  await completion(transaction);
}

/** @param {string} id */
export async function erase(id) {
  const { transaction, headers, messages } = await begin("readwrite");
  headers.delete(id);
  messages.delete(keysOf(id));
  await completion(transaction);
}

/**
 * Also deletes those of other drafts that have expired.
 * @param {string} draft Its id.
 * @returns {Promise<string[]>}
 */
export async function readUnsentPictures(draft) {
  const { unsent } = await begin("readwrite");
  const own = await resultOf(unsent.get(draft));
  const expired = await resultOf(
    unsent.index("saved").getAllKeys(IDBKeyRange.upperBound(Date.now() - UNSENT_LIFETIME_MS)),
  );
  for (const key of expired) if (key !== draft) unsent.delete(key);
  return own?.pictures ?? [];
}

/**
 * @param {string} draft Its id.
 * @param {string[]} pictures
 */
export async function writeUnsentPictures(draft, pictures) {
  const { transaction, unsent } = await begin("readwrite");
  if (pictures.length > 0) unsent.put({ pictures, saved: Date.now() }, draft);
  else unsent.delete(draft);
  transaction.commit();
  await completion(transaction);
}
