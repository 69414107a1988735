// Reads the routes and their fields from the server's OpenAPI document.

import { namesAt, server } from "../server/status.js";

/** @typedef {{name: string, type: string, description: string, isRequired: boolean}} Field */

/**
 * @typedef {object} Route
 * @property {string} method
 * @property {string} path
 * @property {string} summary
 * @property {Field[]} fields
 * @property {string} mediaType Of its body, if it has one.
 * @property {[status: string, meaning: string][]} responses
 */

/**
 * What an example sends in a field of this name, if the field is required.
 * @type {Record<string, unknown>}
 */
const EXAMPLES = {
  messages: [{ role: "user", content: "Hello" }],
  prompt: "A windmill on a hill",
  input: "Hello",
  tokens: [1, 2, 3],
  max_tokens: 100,
  file: "@speech.wav",
};

/**
 * The routes that need more than the document calls required, such as one of two fields.
 * @type {Record<string, string[]>}
 */
const NEEDED = {
  "/tokenize": ["prompt"],
  "/invocations": ["messages"],
  "/v1/responses": ["input"],
};

/**
 * @param {any} document
 * @returns {Route[]}
 */
export function routesOf(document) {
  /** @type {(schema: any) => any} */
  const resolve = (schema) => (schema?.$ref ? document.components.schemas[schema.$ref.split("/").at(-1)] : schema);

  /** @type {(schema: any) => string[]} */
  const requiredBy = (reference) => {
    const { required = [], allOf = [] } = resolve(reference) ?? {};
    return [...required, ...allOf.flatMap(requiredBy)];
  };

  /** @type {(schema: any, prefix?: string) => Omit<Field, "isRequired">[]} */
  const fieldsOf = (reference, prefix = "") => {
    const schema = resolve(reference) ?? {};
    const parts = [...(schema.allOf ?? []), ...(schema.oneOf ?? [])].flatMap((part) => fieldsOf(part, prefix));
    const own = Object.entries(schema.properties ?? {}).flatMap(([name, member]) => {
      const field = { name: prefix + name, type: typeOf(member), description: descriptionOf(member) };
      return [field, ...(prefix ? [] : fieldsOf(member, `${name}.`))];
    });
    return [...parts, ...own].filter((field, index, all) => all.findIndex((it) => it.name === field.name) === index);
  };

  /** @type {(schema: any) => string} */
  const typeOf = (reference) => {
    const schema = resolve(reference) ?? {};
    if (schema.enum) return schema.enum.map((/** @type {unknown} */ value) => JSON.stringify(value)).join(" | ");
    const types = schema.oneOf?.map(typeOf) ?? [schema.type ?? "any"].flat();
    const named = [...new Set(types)].filter((type) => type !== "null" && type !== "");
    const items = schema.items && !schema.items.$ref ? typeOf(schema.items) : "any";
    return named.map((type) => (type === "array" && items !== "any" ? `array of ${items}` : type)).join(" | ");
  };

  /** @type {(schema: any) => string} */
  const descriptionOf = (schema) =>
    schema.description ?? resolve(schema).description ?? schema.oneOf?.map(descriptionOf).find(Boolean) ?? "";

  return Object.entries(document.paths).flatMap(([path, item]) =>
    Object.entries(item)
      .filter(([method]) => method !== "parameters")
      .map(([method, { summary, requestBody, responses }]) => {
        const [mediaType = "", content] = Object.entries(requestBody?.content ?? {})[0] ?? [];
        const required = requiredBy(content?.schema);
        const fields = fieldsOf(content?.schema).map((field) => ({
          ...field,
          isRequired: required.includes(field.name),
        }));
        fields.sort((one, other) => Number(other.isRequired) - Number(one.isRequired));
        /** @type {Route["responses"]} */
        const meanings = Object.entries(responses).map(([status, response]) => [status, response.description]);
        return { method: method.toUpperCase(), path, summary, fields, mediaType, responses: meanings };
      }),
  );
}

/**
 * A small request to a route.
 * @param {Route} route
 * @returns {import("../server/client.js").Call}
 */
export function exampleOf({ method, path, fields, mediaType }) {
  const name = server.info?.models[0].names[0] ?? "NAME";
  const filled = path.replace("{name}", encodeURI(name)).replace("{id}", "RESPONSE_ID");
  const required = fields.filter((field) => field.isRequired).map((field) => field.name);
  const names = NEEDED[path] ?? required;
  const values = Object.fromEntries(names.map((each) => [each, EXAMPLES[each] ?? each.toUpperCase()]));
  if (mediaType.startsWith("multipart")) return { method, path, form: { file: String(EXAMPLES.file) } };
  return { method, path: filled, body: mediaType ? { model: namesAt(path)[0], ...values } : undefined };
}
