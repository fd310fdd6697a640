// The view of one key of a route: its budgets, what waits, and what happened lately.

import { load } from "./data.js";
import { html } from "./dom.js";
import { count, duration, moment, sentence, unknown, visible, words } from "./format.js";
import { briefRow, messageList, refreshButton, searchOnce } from "./messages.js";
import { bar, card, command, fact, keyText, link, loaded, noSuchRoute, note, pair, rows } from "./parts.js";

export const loadKey = (route, key, maxAge) => load("key", { route: route.name, key }, maxAge);

export const keyWaiting = (status) => (status.waiting_exact ? "" : "≥ ") + count(status.waiting);

export function keyView({ routes }, id, key = "") {
  const route = routes.find((r) => r.id === id);
  if (!route) return noSuchRoute(id);
  const status = loadKey(route, key, 3_000);
  const list = (name, order, whenEmpty) =>
    loaded(load(name, { route: route.name, key }, searchOnce), (report) => messageList({ ...report, messages: order(report.messages ?? []) }, briefRow, whenEmpty));
  const forKey = (verb, flags) => command(verb, [route.name], { key, ...flags });
  return [
    html("section.card.wide", html("h2", keyText(key), html("small", "a key of ", link(["route", route.id], route.name))), loaded(status, headline)),
    card("Budgets", "remaining", loaded(status, ({ budgets }) => rows((budgets ?? []).map(budgetRow), "No budget is known for this key."))),
    card("Commands", "", forKey("status"), forKey("pause"), forKey("resume"), forKey("resume", { now: true }), forKey("purge"), command("dlq list", [], { route: route.name, key })),
    card("What waits", ["oldest first ", refreshButton()], list("queue", (all) => all, "No waiting message was found."), forKey("queue list")),
    card("Lately", ["newest first ", refreshButton()], list("history", (all) => all.toReversed(), "The history has nothing for this key."), forKey("history")),
  ];
}

function headline(status) {
  const measured = (text) => (status.running ? text : unknown);
  return [
    status.held_by && html("p.lead", sentence(`held back: ${status.held_by}`)),
    (status.notes ?? []).map((text) => note(sentence(text))),
    html(
      "dl.facts",
      fact("Waiting", keyWaiting(status)),
      fact("In flight", measured(count(status.in_flight))),
      fact("Oldest wait", measured(duration(status.oldest_wait_seconds))),
    ),
  ];
}

function budgetRow(budget) {
  const label = `${budget.limit} · ${words(budget.algorithm)} ${budget.rate ?? ""}`;
  if (budget.unknown) return html("li", pair(label, unknown), html("small", sentence(budget.unknown)));
  const notes = [
    budget.key_template ? `for each ${visible(budget.key_template)}` : "for all keys together",
    budget.shared && "shared with other routes",
    budget.next_at && `next call ${moment(budget.next_at)}`,
    budget.fresh_at && `fresh ${moment(budget.fresh_at)}`,
  ];
  return html(
    "li",
    pair(label, `${count(budget.remaining)} of ${count(budget.capacity)}`),
    bar("good", budget.remaining, budget.capacity),
    html("small", notes.filter(Boolean).join(" · ")),
  );
}
