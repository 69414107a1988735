// Conversations in IndexedDB: a record for each header, and one for each message.

import { scoped } from "../ui/preferences.js";

/** @typedef {import("./conversation.js").Header} Header */
/** @typedef {import("./conversation.js").Message} Message */

/**
 * What has changed in one conversation.
 * @typedef {{header: Header, fields: Partial<Header>, messages: Message[]}} Change
 */

/** Of the records' format. A later one converts them in `onupgradeneeded`. */
const VERSION = 1;

/** @type {Promise<IDBDatabase> | undefined} */
let opened;

function open() {
  const request = indexedDB.open(scoped("conversations"), VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("headers", { keyPath: "id" });
    // Its keys are [conversation, message].
    request.result.createObjectStore("messages");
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
  const transaction = (await opened).transaction(["headers", "messages"], mode);
  return { transaction, headers: transaction.objectStore("headers"), messages: transaction.objectStore("messages") };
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
