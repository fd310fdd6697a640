// The view of a search, whose text may be a message's ID, a key or part of a route's name.

import { load } from "./data.js";
import { html } from "./dom.js";
import { count, visible, waiting } from "./format.js";
import { keyWaiting, loadKey } from "./key.js";
import { fullRow, messageList, refreshButton, searchOnce } from "./messages.js";
import { byUrgency } from "./overview.js";
import { card, command, keyLink, link, loaded, note, pair, rows, wideCard } from "./parts.js";

// Only so many routes are asked about the key, which leaves the browser a connection for the poll. The
// others get a link.
const routesAsked = 4;

export function searchView(overview, query = "") {
  const trace = load("trace", { id: query }, searchOnce);
  const contains = (text) => text.toLowerCase().includes(query.toLowerCase());
  const named = overview.routes.filter((route) => contains(route.name)).map((route) => html("li", pair(link(["route", route.id], route.name), waiting(route))));
  const alike = overview.routes.flatMap((route) =>
    route.busiest_keys.filter(({ key }) => key !== query && contains(key)).map((line) => html("li", pair([keyLink(route, line.key), ` on ${route.name}`], count(line.waiting)))),
  );
  return [
    html("section.card.wide", html("h2", "Search for", html("code", visible(query)))),
    wideCard("As a message's ID", refreshButton(), loaded(trace, (report) => messageList(report, (message) => fullRow(overview, message), "No message with this ID was found.")), command("trace", [query])),
    keyCard(overview, query),
    html(
      "div.stack",
      alike.length > 0 && card("Busy keys like it", "waiting", rows(alike)),
      named.length > 0 && card("Routes", "waiting", rows(named)),
    ),
  ];
}

function keyCard(overview, key) {
  const likelihood = (route) => (route.busiest_keys.some((line) => line.key === key) ? 2 : Math.sign(route.lines));
  const keyed = byUrgency(overview).filter((route) => route.keyed || !route.running).sort((a, b) => likelihood(b) - likelihood(a));
  const toKey = (route) => link(["key", route.id, key], route.name);
  const items = keyed.slice(0, routesAsked).map((route) => html("li", { "data-key": route.id }, pair(toKey(route), loaded(loadKey(route, key, searchOnce), keyWaiting))));
  const rest = keyed.slice(routesAsked);
  return card("As a key", "waiting", rows(items, "No route has keys."), rest.length > 0 && note(["Or look on ", rest.map((route, i) => [i > 0 && ", ", toKey(route)])]));
}
