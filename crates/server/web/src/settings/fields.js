// The settings that a user can change, and the fields of a request that they become.

import { CHAT, namesAt, server } from "../server/status.js";
import { messageOf } from "../ui/format.js";

/** @typedef {Record<string, string>} Settings Each as it was typed. One that is absent is left to the server. */

/**
 * @typedef {object} Field
 * @property {string} label
 * @property {"line" | "number" | "text" | "json" | "choice"} control
 * @property {(text: string) => Record<string, unknown>} [read] Its part of a request. It throws if the text is bad.
 * @property {() => [value: string, label: string][]} [choices] The first is the default.
 * @property {string} [placeholder]
 * @property {string} [hint]
 */

/** @type {Record<string, Field>} */
export const FIELDS = {
  model: {
    label: "Model",
    control: "choice",
    choices: () => namesAt(CHAT).map((name, index) => [index === 0 ? "" : name, name]),
    read: (model) => ({ model }),
  },
  system: { label: "System prompt", control: "text", placeholder: "Instructions that open the conversation" },
  temperature: decimal("Temperature", "temperature", 0, Infinity),
  max_tokens: whole("Max tokens", "max_tokens", 1),
  top_p: decimal("Top p", "top_p", 0, 1),
  top_k: whole("Top k", "top_k", 0),
  min_p: decimal("Min p", "min_p", 0, 1),
  seed: { ...whole("Seed", "seed", 0), placeholder: "Random" },
  repetition_penalty: decimal("Repetition penalty", "repetition_penalty", 0, Infinity),
  presence_penalty: decimal("Presence penalty", "presence_penalty", -2, 2),
  frequency_penalty: decimal("Frequency penalty", "frequency_penalty", -2, 2),
  reasoning_effort: choice("Reasoning", "reasoning_effort", ["none", "low", "medium", "high"]),
  stop: {
    label: "Stop strings",
    control: "text",
    placeholder: "One on each line",
    read: (text) => ({ stop: text.split("\n").filter(Boolean) }),
  },
  attention: {
    label: "Attention",
    control: "choice",
    choices: () => {
      const policies = server.info?.text?.sparse_policies ?? [];
      if (policies.length === 0) return [["", "Dense"]];
      /** @type {[string, string][]} */
      const sparse = policies.map((name) => [`sparse:${name}`, `Sparse: ${name}`]);
      return [["", "Default"], ["dense", "Dense"], ...sparse];
    },
    read: (text) => ({ sparse: text === "dense" ? false : { policy: text.slice("sparse:".length) } }),
  },
  pages: whole("Top pages", "pages", 0),
  schema: {
    label: "JSON Schema",
    control: "json",
    placeholder: '{"type": "object", "properties": {…}}',
    hint: "The reply must follow it. The model does not see it, so describe it in the prompt too.",
    read: (text) => ({
      response_format: { type: "json_schema", json_schema: { name: "reply", schema: schema(text) } },
    }),
  },
  tools: {
    label: "Tools",
    control: "json",
    placeholder: '[{"name": "weather", "parameters": {…}}]',
    hint: "Functions that the model may call. You type their results.",
    read: (text) => ({ tools: tools(text) }),
  },
  tool_choice: choice("Tool choice", "tool_choice", ["required", "none"]),
  size: {
    label: "Size",
    control: "line",
    placeholder: "1024x1024",
    read: (size) => ({ size: asAscii(size).replaceAll(" ", "") }),
  },
  steps: whole("Steps", "num_inference_steps", 1),
  guidance: decimal("Guidance", "guidance_scale", 0, 100),
  negative_prompt: { label: "Negative prompt", control: "text", read: (text) => ({ negative_prompt: text }) },
};

export const FOR_PICTURES = ["size", "steps", "guidance", "negative_prompt"];
const FOR_TEXT = Object.keys(FIELDS).filter((name) => !FOR_PICTURES.includes(name));

/**
 * The fields of a chat completion, all but its messages.
 * @param {Settings} settings
 * @returns {Record<string, any>}
 */
export function chatFields(settings) {
  const { pages, tool_choice, ...fields } = read(settings, FOR_TEXT);
  if (pages !== undefined && fields.sparse !== false) fields.sparse = { ...fields.sparse, top_k: pages };
  if (fields.tools && tool_choice) fields.tool_choice = tool_choice;
  return { model: namesAt(CHAT)[0], ...fields };
}

/** @param {Settings} settings */
export function pictureFields(settings) {
  return read(settings, [...FOR_PICTURES, "seed"]);
}

/**
 * With a seed, the same request gives the same reply again: when it is inspected, or run as code.
 * @param {Settings} settings
 * @param {string} [seed]
 * @returns {Settings}
 */
export function seeded(settings, seed = randomSeed()) {
  return { ...settings, seed: settings.seed?.trim() || seed };
}

export function randomSeed() {
  return String(crypto.getRandomValues(new Uint32Array(1))[0]);
}

/**
 * What is wrong with a setting, or nothing.
 * @param {string} name
 * @param {string} text
 */
export function faultOf(name, text) {
  try {
    if (text.trim()) FIELDS[name].read?.(text);
    return "";
  } catch (error) {
    return messageOf(error);
  }
}

/**
 * @param {Settings} settings
 * @param {string[]} names
 */
function read(settings, names) {
  /** @type {Record<string, any>} */
  const fields = {};
  for (const name of names.filter((each) => settings[each]?.trim())) {
    const fault = faultOf(name, settings[name]);
    if (fault) throw new Error(`Check the setting “${FIELDS[name].label}”. ${fault}`);
    Object.assign(fields, FIELDS[name].read?.(settings[name]));
  }
  return fields;
}

/**
 * @param {string} label
 * @param {string} name
 * @param {number} least
 * @param {number} most
 * @returns {Field}
 */
function decimal(label, name, least, most) {
  const range = most === Infinity ? `of ${least} or more` : `from ${least} to ${most}`;
  const read = (/** @type {string} */ text) => {
    // A phone's keypad may have a comma in place of the point.
    const value = Number(asAscii(text).replace(",", "."));
    if (!Number.isFinite(value) || value < least || value > most) throw new Error(`It must be a number ${range}.`);
    return { [name]: value };
  };
  return { label, control: least < 0 ? "line" : "number", placeholder: "Default", read };
}

/**
 * @param {string} label
 * @param {string} name
 * @param {number} least
 * @returns {Field}
 */
function whole(label, name, least) {
  const read = (/** @type {string} */ text) => {
    const digits = asAscii(text);
    if (!/^\d{1,15}$/.test(digits) || Number(digits) < least) {
      throw new Error(`It must be a whole number of ${least} or more, in at most 15 digits.`);
    }
    return { [name]: Number(digits) };
  };
  return { label, control: "number", placeholder: "Default", read };
}

/**
 * @param {string} label
 * @param {string} name
 * @param {string[]} values
 * @returns {Field}
 */
function choice(label, name, values) {
  /** @type {[string, string][]} */
  const choices = values.map((value) => [value, value[0].toUpperCase() + value.slice(1)]);
  return { label, control: "choice", choices: () => [["", "Default"], ...choices], read: (text) => ({ [name]: text }) };
}

/**
 * An input method writes full-width digits and its own signs.
 * @param {string} text
 */
function asAscii(text) {
  return text.normalize("NFKC").trim().replace("。", ".").replace("−", "-").replace("×", "x");
}

/** @param {string} text */
function schema(text) {
  const value = json(text);
  if (!isObject(value)) throw new Error("It must be a JSON object.");
  return value;
}

/**
 * Takes one tool or a list, each as OpenAI writes it or as its `function` alone.
 * @param {string} text
 */
function tools(text) {
  return [json(text)].flat().map((tool, index) => {
    const { type = "function", ...rest } = isObject(tool) ? tool : {};
    const definition = rest.function ?? rest;
    if (type !== "function" || typeof definition.name !== "string") {
      throw new Error(`Tool ${index + 1} must be a function with a "name".`);
    }
    if (definition.input_schema) throw new Error(`Tool ${index + 1} has "input_schema"; call it "parameters".`);
    return { type, function: definition };
  });
}

/** @param {string} text */
function json(text) {
  try {
    return JSON.parse(text.trim(), (key, value) => {
      const isRounded = (/** @type {unknown} */ it) => Number.isInteger(it) && !Number.isSafeInteger(it);
      if (["const", "enum"].includes(key) && [value].flat().some(isRounded)) {
        throw new RangeError(`An integer in "${key}" is too large to be sent exactly; make it a string.`);
      }
      return value;
    });
  } catch (error) {
    throw error instanceof SyntaxError ? new Error(`It is not JSON: ${error.message}`) : error;
  }
}

/** @param {unknown} value */
function isObject(value) {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}
