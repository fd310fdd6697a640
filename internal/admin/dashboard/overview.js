// What every view has around it: the sums, what needs attention, and the lists of routes and workers.

import { addressOf } from "./address.js";
import { byId, html, patch } from "./dom.js";
import { count, plural, rate, sentence, tone, unknown, visible, waiting, words } from "./format.js";
import { copyable, fact, link, pair, rows, wideCard } from "./parts.js";

const fewRoutes = 8; // So few need no filter.
const concernsOnTop = 3;

// concernOf returns the worst concern about what holds a route back or loses its messages.
const concernOf = (overview, route) => overview.attention.find((concern) => concern.route === route.id);

// byUrgency puts routes with concerns first, then those with messages that wait. Otherwise it keeps the
// file's order, so that the list holds still.
export function byUrgency(overview) {
  const rank = (route) => {
    const concern = concernOf(overview, route);
    if (concern) return concern.urgent ? 0 : 1;
    return route.oldest_wait_seconds > 5 || route.dead_letters ? 2 : 3;
  };
  const ranks = new Map(overview.routes.map((route) => [route, rank(route)]));
  return overview.routes.toSorted((a, b) => ranks.get(a) - ranks.get(b));
}

// mostPressing returns the route that the page opens on.
export function mostPressing(overview) {
  const [first] = byUrgency(overview);
  if (concernOf(overview, first)) return first;
  return overview.routes.toSorted((a, b) => b.backlog - a.backlog || b.dead_letters - a.dead_letters || b.rate_out - a.rate_out)[0];
}

export function showOverview(overview, view, subject) {
  const { attention, workers } = overview;
  document.title = attention.length ? `(${count(attention.length)}) shaper` : "shaper";
  patch(byId("summary"), summary(overview));
  byId("attention").hidden = view === "attention";
  patch(
    byId("attention"),
    html("h3", "Needs attention", attention.length > concernsOnTop && html("small", link(["attention"], `All ${count(attention.length)}`))),
    rows(attention.slice(0, concernsOnTop).map((concern) => concernRow(overview, concern)), "Nothing does."),
  );
  patch(byId("workers"), rows(workers.map(workerRow), "None is running."));
  showRoutes(overview, ["route", "key"].includes(view) && subject);
}

export function attentionView(overview) {
  const { attention } = overview;
  const items = attention.map((concern) => concernRow(overview, concern));
  return wideCard("Needs attention", plural(attention.length, "item"), rows(items, "Nothing does."));
}

function summary({ routes, dead_letters }) {
  // A sum that leaves out a route is marked as a lower bound.
  const sum = (field, format, isKnown) => {
    const known = routes.filter(isKnown);
    if (routes.length && !known.length) return unknown;
    return (known.length < routes.length ? "≥ " : "") + format(known.reduce((total, route) => total + route[field], 0));
  };
  const letters = dead_letters && Object.values(dead_letters).reduce((total, n) => total + n, 0);
  return [
    fact("In", sum("rate_in", rate, (route) => route.running)),
    fact("Out", sum("rate_out", rate, (route) => route.running)),
    fact("Waiting", sum("backlog", count, (route) => route.backlog_known)),
    fact("Dead letters", link(["dead-letters"], count(letters))),
  ];
}

function concernRow({ routes }, { urgent, route: id, dead_letters, text, command }) {
  const name = routes.find((route) => route.id === id)?.name;
  const subject = name ? link(["route", id], name) : dead_letters && link(["dead-letters", dead_letters], dead_letters);
  return html(
    "li.concern",
    { "data-key": `${id} ${dead_letters}` },
    html(`span.dot.${urgent ? "bad" : "warn"}`, urgent && html("span.unseen", "Urgent: "), subject && [html("b", subject), " "], sentence(text)),
    command && copyable(command),
  );
}

function workerRow({ name, problem, config_refused, routes }) {
  return html("li", pair(html(`span.dot.${problem ? "bad" : config_refused ? "warn" : "good"}`, visible(name)), count(routes)));
}

function showRoutes(overview, chosenID) {
  const filter = byId("filter");
  filter.hidden = overview.routes.length <= fewRoutes && !filter.value;
  const wanted = filter.value.trim().toLowerCase();
  const matching = byUrgency(overview).filter((route) => `${route.name} ${words(route.state)}`.toLowerCase().includes(wanted));
  const links = matching.map((route) => {
    const concern = concernOf(overview, route);
    return html(
      "a",
      { href: addressOf("route", route.id), "data-key": route.id, "aria-current": route.id === chosenID },
      pair(html(`span.dot.${concern ? (concern.urgent ? "bad" : "warn") : tone(route)}`, route.name), waiting(route)),
      html("small", words(route.state), route.running && ` · ${rate(route.rate_in)} in · ${rate(route.rate_out)} out`),
    );
  });
  patch(byId("routes"), links.length ? links : html("p.empty", overview.routes.length ? "No route matches." : "There are none."));
}
