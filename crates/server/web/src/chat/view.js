// The chat: which conversation is open, and what the user's actions do to it.

import { showRequest } from "../server/snippets-view.js";
import { CHAT, onServerChange, SPEAK, server, serves } from "../server/status.js";
import { SettingsForm } from "../settings/form.js";
import { h, oncePerFrame } from "../ui/dom.js";
import { button, iconButton } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { recall, remember } from "../ui/preferences.js";
import { isForInputMethod } from "../ui/textarea.js";
import { exportConversations } from "./archive.js";
import { Composer } from "./composer.js";
import { Conversation, newId } from "./conversation.js";
import { Library } from "./library.js";
import { startReply } from "./replies.js";
import { requestFor, wholeCalls } from "./requests.js";
import { settingsPanel } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { speaker } from "./speaker.js";
import { Transcript } from "./transcript.js";
import { welcome } from "./welcome.js";

/** @typedef {import("./conversation.js").Message} Message */
/** @typedef {import("./requests.js").Turn} Turn */
/** @typedef {import("../settings/fields.js").Settings} Settings */

const TITLE_LENGTH = 80;

/**
 * @param {(example: {turns: Turn[], settings: Settings}) => void} inspect
 * @returns {import("../main.js").View}
 */
export function chatView(inspect) {
  let current = emptyConversation();
  const redraw = oncePerFrame(draw);
  const library = new Library(redraw);
  const sidebar = new Sidebar(library);
  const form = new SettingsForm(changeSettings);
  const settings = settingsPanel(form, () => changeSettings({}));
  const composer = new Composer({ send: (turn) => say(current.header.leaf, [turn]), stop });
  const transcript = new Transcript(
    {
      edit,
      regenerate: (reply) => attempt(() => answer(current.path(reply.parent).at(-1))),
      choose: (message) => library.save(current, { leaf: current.newestBelow(message) }),
      inspect: (reply) => inspect({ turns: current.path(reply.parent), settings: reply.settings ?? {} }),
      showRequest: (reply) => showRequest(() => requestFor(current.path(reply.parent), reply.settings ?? {})),
      answerCalls,
    },
    welcome((text) => composer.append(text)),
  );

  const model = form.control("model", { class: "model", "aria-label": "Model" });
  const newChat = iconButton("add", "New conversation", () => open(emptyConversation(), "push"));
  const spacer = h("span", { class: "spacer" });
  const toolbar = h("div", { class: "toolbar" }, sidebar.panel.toggle, newChat, model, spacer, settings.toggle);
  const problem = h("span", {});
  const rescue = button("Export this one", () => exportConversations(library, [current]).catch(notifyError));
  const warning = h("div", { class: "problem unsaved", role: "alert", hidden: true }, problem, rescue);
  const foot = h("div", { class: "foot" }, warning, composer.element);
  const middle = h("div", { class: "middle" }, toolbar, transcript.element, foot);
  const element = h(
    "section",
    { class: "chat", "aria-label": "Chat" },
    sidebar.panel.element,
    middle,
    settings.element,
  );

  middle.addEventListener("dragover", (event) => event.preventDefault());
  middle.addEventListener("drop", (event) => composer.takeFiles(event, event.dataTransfer));
  addEventListener("keydown", (event) => {
    const isInFront = !element.hidden && !document.querySelector("dialog:modal");
    if (event.key === "Escape" && isInFront && !isForInputMethod(event)) stop();
  });
  speaker.onChange = redraw;
  onServerChange(redraw);

  function draw() {
    const wasDeleted = current.header.leaf && !library.conversations.has(current.header.id);
    if (wasDeleted) {
      open(emptyConversation(), "replace");
    }
    sidebar.draw(current);
    transcript.draw(current);
    if (form.values !== current.header.settings) form.show(current.header.settings);
    settings.toggle.dataset.count = String(Object.keys(form.values).filter((name) => name !== "model").length);
    composer.isBusy = current.running !== null;
    model.hidden = !serves(CHAT);
    warning.hidden = !library.problem;
    if (library.problem) problem.textContent = `New messages are not saved. ${library.problem}`;
  }

  /**
   * @param {Conversation} conversation
   * @param {"push" | "replace"} entry What becomes of the browser's history.
   */
  function open(conversation, entry) {
    const address = `#/chat/${conversation.header.leaf ? conversation.header.id : ""}`;
    if (!element.hidden) history[`${entry}State`](null, "", address);
    if (conversation !== current) speaker.stop();
    current = conversation;
    transcript.follow();
    if (!document.querySelector("dialog:modal")) composer.focus();
    redraw();
  }

  /** @param {string} id */
  async function show(id) {
    await library.ready;
    // The tab's own link names no conversation, and leads back to the open one.
    const isReturn = !location.hash.startsWith("#/chat/");
    const known = library.conversations.get(id);
    if (id && !known) notifyError("That conversation is not in this browser. Import it, if you have exported it.");
    const wanted = known ?? (isReturn || !current.header.leaf ? current : emptyConversation());
    const address = location.hash;
    await library.load(wanted);
    if (location.hash === address) open(wanted, "replace");
  }

  /** @param {Settings} values */
  function changeSettings(values) {
    remember("settings-v1", JSON.stringify(values));
    library.save(current, { settings: values });
  }

  /**
   * Adds messages after `parent`, and asks for the reply. It throws, and changes nothing, if a setting is bad.
   * @param {string | null} parent
   * @param {Turn[]} turns
   */
  function say(parent, turns) {
    requestFor(turns, current.header.settings);
    const isFirst = current.messages.size === 0;
    const title = isFirst ? titleOf(turns[0]) : current.header.title;
    /** @type {Message | undefined} */
    let last;
    for (const turn of turns) {
      last = current.compose({ ...turn, parent: last?.id ?? parent });
      library.save(current, { ...(isFirst && { title }), leaf: last.id, updated: Date.now() }, last);
    }
    if (isFirst) {
      open(current, "replace");
      // Otherwise the browser may clear its storage when the disk fills.
      navigator.storage?.persist();
    }
    answer(last);
  }

  /** @param {Message | undefined} message */
  function answer(message) {
    if (!message || current.running) return;
    transcript.follow();
    if (!server.info || serves(CHAT) || message.isForPicture) startReply(library, current, message, composer.isSpoken);
    else if (serves(SPEAK)) speaker.read(message.id, message.content);
  }

  /**
   * @param {Message} message
   * @param {string} content
   */
  function edit({ parent, role, pictures, isForPicture }, content) {
    if (current.running) return false;
    if (role === "user") return attempt(() => say(parent, [{ role, content, pictures, isForPicture }]));
    const edited = current.compose({ parent, role, content, finish: "stop" });
    library.save(current, { leaf: edited.id }, edited);
    return true;
  }

  /**
   * @param {Message} reply
   * @param {string[]} results
   */
  function answerCalls(reply, results) {
    /** @type {Turn[]} */
    const turns = wholeCalls(reply).map((call, index) => ({ role: "tool", content: results[index], callId: call.id }));
    attempt(() => say(reply.id, turns));
  }

  function stop() {
    current.running?.stop();
    speaker.stop();
  }

  return { element, show: (id) => show(id).catch(notifyError) };
}

function emptyConversation() {
  const settings = JSON.parse(recall("settings-v1") || "{}");
  // The next server at this address may have other models.
  for (const name of ["model", "attention", "pages"]) delete settings[name];
  const conversation = new Conversation({ id: newId(), title: "", updated: 0, leaf: null, settings });
  conversation.isLoaded = true;
  return conversation;
}

/** @param {Turn} turn */
function titleOf({ content }) {
  const opening = content.trim().replace(/\s+/g, " ").slice(0, TITLE_LENGTH);
  return opening.toWellFormed() || "A picture";
}

/**
 * Whether the action succeeded. If not, the user is told why.
 * @param {() => void} action
 */
function attempt(action) {
  try {
    action();
    return true;
  } catch (error) {
    notifyError(error);
    return false;
  }
}
