// The view of one route.

import { addressOf } from "./address.js";
import { chart } from "./chart.js";
import { load } from "./data.js";
import { reasonsCard } from "./deadletters.js";
import { html } from "./dom.js";
import { count, duration, heldBy, plural, rate, sentence, tone, unknown, visible, waiting, words } from "./format.js";
import { bar, card, command, fact, keyLink, noSuchRoute, note, pair, rows } from "./parts.js";

const spans = new Map([["5m", 300_000], ["1h", 3_600_000]]);
const notRunning = "Unknown until a worker reports on it.";

export function routeView(overview, id, spanName) {
  const route = overview.routes.find((r) => r.id === id);
  if (!route) return noSuchRoute(id);
  return [
    headline(route),
    charts(route, Date.parse(overview.time), spans.has(spanName) ? spanName : "5m"),
    keysCard(route),
    html(
      "div.stack",
      route.callers && callersCard(route.callers),
      card("Limits", "", rows(route.limits.map(limitRow), route.running ? "This route has no limit." : notRunning)),
      reasonsCard(overview, route),
    ),
  ];
}

function headline(route) {
  const measured = (text) => (route.running ? text : unknown);
  const allUnread = route.unread > 0 && route.unread === route.backlog;
  const { delivered, dropped, lost } = route.totals;
  const warning = (label, text) => html("li", html("span.badge.warn", label), sentence(text));
  return html(
    "section.card.wide",
    html("h2", route.name, html(`span.badge.${tone(route)}`, words(route.state)), route.worker && html("small", `on ${visible(route.worker)}`)),
    html("p.lead", heldBy(route)),
    html(
      "ul.remarks",
      route.hung_calls > 0 && warning("hanging", `no answer yet to ${plural(route.hung_calls, "call")}, for up to ${duration(route.longest_call_seconds)}`),
      lost > 0 && warning("lost", `the source removed ${plural(lost, "message")} that waited`),
      route.orders.map((order) => warning("order", order)),
    ),
    route.state === "paused" && command("resume", [route.name]),
    ["outage", "throttled"].includes(route.state) && command("resume", [route.name], { now: true }),
    html(
      "dl.facts",
      fact("Waiting", waiting(route)),
      route.scheduled > 0 && fact("Not yet due", count(route.scheduled)),
      fact("Oldest wait", allUnread ? unknown : measured(duration(route.oldest_wait_seconds))),
      fact("Drains in", route.drain_seconds === null ? unknown : duration(route.drain_seconds)),
      fact("In flight", measured(count(route.in_flight))),
      fact("Lines", measured(count(route.lines))),
      fact("Parked", measured(count(route.parked))),
      fact("Delivered", measured(count(delivered))),
      fact("Dropped", measured(count(dropped))),
    ),
  );
}

function charts(route, now, spanName) {
  const points = load("trend", { route: route.id }, 5_000).data ?? [];
  const end = Math.max(now, points.at(-1)?.time ?? 0);
  const samples = route.running ? [...points, { ...route, time: end }] : points;
  const choice = [...spans.keys()].map((name) =>
    html("a.span", { href: addressOf("route", route.id, name), "aria-current": name === spanName }, name),
  );
  // A worker that has just started has little history, which would be lost in a wide chart.
  const minutes = Math.max(1, Math.ceil((end - (points[0]?.time ?? end)) / 60_000));
  const span = spanName === "5m" ? Math.min(minutes * 60_000, spans.get(spanName)) : spans.get(spanName);
  const draw = (label, series) => chart({ label, samples, series, end, span });
  // A limit with a key or a cost does not bound the number of messages that the chart shows.
  const guides = route.limits.filter((limit) => !limit.key && !limit.cost && limit.per_second).map((limit, _, all) => ({
    name: all.length > 1 ? `Limit now (${limit.name})` : "Limit now",
    tone: "warn", guide: true, value: () => limit.per_second, format: rate,
  }));
  return [
    card("Traffic", ["messages a second ", choice], draw("Traffic in and out against the limits", [
      { name: "In", tone: "busy", value: (s) => s.rate_in, format: rate },
      { name: "Out", tone: "good", area: true, value: (s) => s.rate_out, format: rate },
      ...guides,
    ])),
    card("Backlog", "messages", draw("Backlog over time", [{ name: "Waiting", tone: "backlog", area: true, value: (s) => s.backlog, format: count }])),
  ];
}

function keysCard(route) {
  const most = Math.max(1, ...route.busiest_keys.map((line) => line.waiting));
  const items = route.busiest_keys.map(({ key, waiting, held_by, trouble }) =>
    html(
      "li",
      { "data-key": key },
      pair([keyLink(route, key), trouble && [" ", html("span.badge.warn", words(trouble))]], count(waiting)),
      bar(trouble ? "warn" : "backlog", waiting, most),
      held_by && html("small", visible(held_by)),
    ),
  );
  const held = Object.entries(route.lines_in).filter(([state, lines]) => state !== "sound" && lines > 0);
  // A worker leaves the keys out of a report that would be too large for NATS.
  const noKeys = route.oldest_wait_seconds > 0 || route.unread > 0 ? "Which keys wait is unknown." : "No key has a backlog.";
  const whenEmpty = route.keyed ? noKeys : "This route has no keys.";
  return card(
    "Keys",
    "waiting",
    rows(items, route.running ? whenEmpty : notRunning),
    held.length > 0 && note(`Held lines, by state: ${held.map(([state, lines]) => `${words(state)} ${count(lines)}`).join(", ")}.`),
    route.keyed && route.unread > 0 && note(`Not yet counted by key: ${plural(route.unread, "message")} in the source.`),
  );
}

function callersCard({ listen, waiting, refused, refused_by }) {
  const reasons = Object.entries(refused_by ?? {}).map(([reason, n]) => `${count(n)} ${words(reason)}`);
  return card("Callers", listen, rows([
    html("li", pair("Waiting for their turn", count(waiting))),
    html("li", pair("Refused since the workers started", count(refused)), reasons.length > 0 && html("small", reasons.join(" · "))),
  ]));
}

function limitRow(limit) {
  const notes = [
    limit.key && `for each ${visible(limit.key)}, ${plural(limit.budgets, "budget")}`,
    limit.cost && `a message costs ${visible(limit.cost)}`,
    limit.shared && "shared with other routes",
    limit.overridden && "set by an operator",
  ].filter(Boolean);
  return html("li", pair(`${limit.name} · ${words(limit.algorithm)}`, limit.rate), notes.length > 0 && html("small", notes.join(" · ")));
}
