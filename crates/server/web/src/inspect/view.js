// One prompt under one setting or two, token by token.

import { showRequest } from "../server/snippets-view.js";
import { CHAT, onServerChange, server, serves } from "../server/status.js";
import { randomSeed, seeded } from "../settings/fields.js";
import { fill, h, oncePerFrame } from "../ui/dom.js";
import { count, counted } from "../ui/format.js";
import { button, iconButton } from "../ui/icons.js";
import { notifyError } from "../ui/notices.js";
import { growingTextarea, keepDraft } from "../ui/textarea.js";
import { firstDifference, Run, scoredRequest } from "./run.js";
import { Side } from "./side.js";
import { legend } from "./tokens.js";

/** @typedef {import("../chat/requests.js").Turn} Turn */
/** @typedef {import("../settings/fields.js").Settings} Settings */

export function inspectView() {
  /**
   * What came with a prompt from the chat: the messages before it, and its pictures.
   * @type {{earlier: Turn[], pictures?: string[]}}
   */
  let context = { earlier: [] };
  let abort = new AbortController();
  /** The token whose alternatives are shown, or -1 until the user chooses one. */
  let chosen = -1;
  /** Both sides share it, so that only their settings make them differ. */
  let seed = randomSeed();
  let isEdited = false;
  const redraw = oncePerFrame(draw);

  const actions = {
    choose(/** @type {number} */ index) {
      chosen = index;
      draw();
    },
    showRequest: (/** @type {Side} */ side) => showRequest(() => requestOf(side)),
    onEdit() {
      isEdited = true;
    },
  };
  const [a, b] = [new Side("A", actions), new Side("B", actions)];
  const prompt = growingTextarea({ "aria-label": "Prompt", placeholder: "Write a prompt" }, start);
  prompt.value = "Explain in two sentences how a windmill works.";
  keepDraft(prompt, "inspect");
  const compares = h("input", { type: "checkbox", checked: true, onchange: redraw });
  const go = button("Run", () => (isRunning() ? abort.abort() : start()));
  go.classList.add("primary");
  const carried = h("div", { class: "carried" });
  const tip = h("p", { class: "tip" });
  const verdict = h("p", { class: "verdict", role: "status" });
  const summary = h("div", { class: "summary" }, verdict, legend());
  const switchRow = h("label", { class: "check" }, compares, "Compare two settings");
  const element = h(
    "section",
    { class: "page inspect", "aria-label": "Inspect" },
    h("h1", {}, "Inspect"),
    h("p", { class: "lead" }, "The probability of each token, and the first token where two settings differ."),
    h("div", { class: "composer" }, carried, prompt, h("div", { class: "row apart" }, switchRow, go)),
    h("div", { class: "sides" }, a.settings, b.settings),
    tip,
    summary,
    h("div", { class: "sides" }, a.result, b.result),
  );

  onServerChange(() => {
    const policy = server.info?.text?.sparse_policies[0];
    const greedy = { temperature: "0", max_tokens: "200" };
    if (!isEdited) {
      a.form.show(policy ? { ...greedy, attention: "dense" } : greedy);
      b.form.show(
        policy ? { ...greedy, attention: `sparse:${policy}`, pages: "1" } : { ...greedy, temperature: "0.8" },
      );
    }
    const advice = "To compare dense attention with sparse, start the server with --sparse-policy quest.";
    tip.textContent = !server.info || policy ? "" : serves(CHAT) ? advice : "This server has no text model to inspect.";
    redraw();
  });

  function isRunning() {
    return [a, b].some((side) => side.run?.isOver === false);
  }

  /** @param {Side} side */
  function requestOf(side) {
    const { earlier, pictures } = context;
    /** @type {Turn[]} */
    const own = prompt.value || pictures ? [{ role: "user", content: prompt.value, pictures }] : [];
    if (earlier.length + own.length === 0) throw new Error("Write a prompt first.");
    return scoredRequest([...earlier, ...own], seeded(side.form.values, seed));
  }

  function start() {
    try {
      seed = randomSeed();
      const runs = (compares.checked ? [a, b] : [a]).map((side) => new Run(requestOf(side)));
      abort.abort();
      abort = new AbortController();
      chosen = -1;
      a.start(runs[0]);
      b.start(runs[1]);
      for (const run of runs) run.receive(abort.signal, redraw);
      draw();
      summary.scrollIntoView({ block: "nearest" });
    } catch (error) {
      notifyError(error);
    }
  }

  function draw() {
    const difference = a.run && b.run ? firstDifference(a.run, b.run) : -1;
    for (const side of [a, b]) side.draw(chosen < 0 ? Math.max(difference, 0) : chosen, difference);
    b.settings.hidden = !compares.checked;
    summary.hidden = !a.run;
    const [label, said] = [isRunning() ? "Stop" : "Run", verdictOf(a.run, b.run, difference)];
    if (go.textContent !== label) go.textContent = label;
    if (verdict.textContent !== said) verdict.textContent = said;
  }

  /** @param {typeof context} given */
  function carry(given) {
    context = given;
    const { earlier, pictures = [] } = given;
    const drop = iconButton("close", "Leave them out", () => carry({ earlier: [] }));
    const counts = `${counted(earlier.length, "earlier message")} and ${counted(pictures.length, "picture")}`;
    fill(carried, ...(earlier.length + pictures.length > 0 ? [`With ${counts} from the chat`, drop] : []));
  }

  /** @param {{turns: Turn[], settings: Settings}} example A reply's request, which gives the same tokens again. */
  function load({ turns, settings }) {
    const last = turns.at(-1);
    const own = last?.role === "user" ? last : undefined;
    carry({ earlier: own ? turns.slice(0, -1) : turns, pictures: own?.pictures });
    prompt.value = own?.content ?? "";
    isEdited = true;
    compares.checked = false;
    for (const side of [a, b]) side.form.show(settings);
    start();
  }

  return { element, load };
}

/**
 * @param {Run | undefined} one
 * @param {Run | undefined} other
 * @param {number} difference
 */
function verdictOf(one, other, difference) {
  if (!one || !other) return "Choose a token, by click or with the arrow keys, to see its alternatives.";
  if (difference >= 0) return `The replies first differ at token ${count(difference + 1)}.`;
  if (!one.isOver || !other.isOver) return "The replies are the same so far.";
  const shared = Math.min(one.tokens.length, other.tokens.length);
  if (shared === 0) return "There is nothing to compare.";
  if (one.tokens.length !== other.tokens.length) return `The same for ${counted(shared, "token")}, where one ends.`;
  const isExact = one.tokens.every((token, index) => token.logprob === other.tokens[index].logprob);
  return `Both have the same ${counted(shared, "token")}, with ${isExact ? "the same" : "other"} probabilities.`;
}
