// Lists of messages: those that wait, and what became of others. The worker gives no body or header.

import { html } from "./dom.js";
import { duration, moment, sentence, visible, words } from "./format.js";
import { command, keyLink, link, note, pair, rows } from "./parts.js";

const tones = { delivered: "good", waiting: "busy", in_flight: "busy", dropped: "warn", dead_lettered: "bad" };

// A search of the history or the backlog is costly, so it is repeated only on request.
export const searchOnce = Infinity;
export const refreshButton = () => html("button.refresh", { type: "button" }, "Refresh");

// messageList shows a report's messages, and says what the report leaves out.
export function messageList(report, row, whenEmpty) {
  return [
    rows((report.messages ?? []).map(row), whenEmpty),
    report.more && note("There are more."),
    (report.gaps ?? []).map(({ from, to, why }) => note(`History is missing from ${moment(from)} to ${moment(to)}: ${visible(why)}.`)),
    (report.notes ?? []).map((text) => note(sentence(text))),
  ];
}

const idOf = (message) => message.message_id || message.id;
const outcome = (message) => html(`span.badge.${tones[message.outcome] ?? "quiet"}`, message.outcome === "unknown" ? "no outcome" : words(message.outcome));

export function briefRow(message) {
  const notes = [
    `published ${moment(message.published)}`,
    message.due && `due ${moment(message.due)}`,
    message.calls?.length > 0 && `calls: ${message.calls.map((call) => call.status || call.answer).join(", ")}`,
    message.reason,
  ];
  const id = link(["search", idOf(message)], html("code", visible(idOf(message))));
  return html("li", { "data-key": message.id }, pair(id, outcome(message)), html("small", notes.filter(Boolean).join(" · ")));
}

// fullRow tells one message's story, step by step.
export function fullRow({ routes }, message) {
  const route = routes.find((r) => r.name === message.route || r.id === message.route);
  const step = (time, text) => html("li", html("time", time && moment(time)), html("span", visible(text)));
  const waits = message.outcome === "waiting";
  return html(
    "li",
    pair(route ? [link(["route", route.id], route.name), message.key && [" · ", keyLink(route, message.key)]] : visible(message.route), outcome(message)),
    html(
      "ol.steps",
      step(message.published, "Published"),
      (message.calls ?? []).map((call) => step(call.at, `Call: ${[call.status, words(call.answer)].filter(Boolean).join(" ")}, after ${duration(call.seconds)}${!call.status && call.detail ? ` (${call.detail})` : ""}`)),
      message.settled && step(message.settled, sentence([words(message.outcome), message.reason].filter(Boolean).join(": "))),
      message.due && step(message.due, "Due"),
      waits && step("", sentence(`waits${message.where ? ` (${message.where})` : ""}${message.held_by ? `: ${message.held_by}` : ""}`)),
    ),
    waits && route && html("div.commands", command("queue show", [route.name, idOf(message)]), command("purge", [route.name], { id: idOf(message) })),
  );
}
