// The small pieces that the views are made of.

import { addressOf } from "./address.js";
import { html, svg } from "./dom.js";
import { commandLine, isExact, sentence, visible } from "./format.js";

export const link = (address, ...children) => html("a", { href: addressOf(...address) }, children);

export const card = (title, aside, ...children) =>
  html("section.card", { "data-key": title }, html("h3", title, aside && html("small", aside)), children);

export const wideCard = (...contents) => html("div.wide", card(...contents));

export const fact = (name, value) => html("div", { "data-key": name }, html("dt", name), html("dd", value));

export const pair = (label, value) => html("div.pair", html("span", label), html("span", value));

export const note = (text) => html("p.empty", text);

export const rows = (items, whenEmpty) => (items.length ? html("ul.rows", items) : note(whenEmpty));

export const keyText = (key) => (key ? html("code", visible(key)) : html("i", "no key"));

export const keyLink = (route, key) => (isExact(key) ? link(["key", route.id, key], keyText(key)) : keyText(key));

export const bar = (tone, part, all) =>
  svg("svg", { class: `bar ${tone}`, "aria-hidden": true }, svg("rect", { width: `${part && Math.max(1, (100 * part) / all)}%`, height: 5, rx: 2.5 }));

// copyable shows a command with a button that copies it.
export const copyable = (line) =>
  html("div.command", { "data-key": line }, html("code", line), html("button.copy", { type: "button", "aria-label": `Copy ${line}` }, "Copy"));

// command is copyable for a shaper command. It shows nothing if a value could not be given exactly.
export function command(verb, args, flags = {}) {
  return [...args, ...Object.values(flags)].every((value) => isExact(String(value))) && copyable(commandLine(verb, args, flags));
}

// loaded shows an answer from load, or that there is none.
export function loaded({ data, error }, show) {
  if (error) return html("p.unknown", sentence(`unknown: ${error}`));
  return data === undefined ? note("Looking…") : show(data);
}

export const noSuchRoute = (id) => html("section.card.wide", html("h2", "No such route"), note(`No worker that answered has a route ${visible(id)}.`));
