// The dead letters that are stored, by reason and cause. They are filed under the name that their route
// had at the time.

import { load } from "./data.js";
import { html } from "./dom.js";
import { count, plural, sentence, visible } from "./format.js";
import { bar, card, command, link, loaded, note, pair, rows, wideCard } from "./parts.js";

const loadLetters = () => load("dead-letters", {}, 3_000);
const cannotCount = "Unknown, since NATS did not say.";

// deadLettersView shows the letters that are stored under one name, or under all.
export function deadLettersView(overview, onlyName) {
  const answer = loadLetters();
  if (!answer.data) return wideCard("Dead letters", "", loaded(answer));
  const { routes, problem } = answer.data;
  const named = Object.entries(routes).filter(([name]) => !onlyName || name === onlyName);
  if (!named.length) return wideCard("Dead letters", "", note(onlyName ? `None is stored for ${visible(onlyName)}.` : "None is stored."));
  return named.map(([name, { total, uncounted, causes }]) =>
    wideCard(
      `Dead letters of ${name}`,
      `${count(total)} stored`,
      whoseName(overview, name),
      html("ul.rows", causes.map((cause) => causeRow(name, cause, total))),
      uncountedNote(uncounted, problem),
      uncounted > 0 && command("dlq list", [], { route: name }),
    ),
  );
}

function whoseName({ routes }, name) {
  if (routes.some((route) => route.name === name)) return null;
  const renamed = routes.find((route) => route.id === name);
  return note(renamed ? `This route is now named ${renamed.name}.` : "No route has this name now.");
}

function causeRow(route, { reason, text, count: letters }, total) {
  const filter = { route, reason, ...(text && { detail: text }) };
  return html(
    "li",
    { "data-key": `${reason} ${text}` },
    pair([html("code", visible(reason)), text && ` ${visible(text)}`], count(letters)),
    bar("bad", letters, total),
    html("div.commands", command("dlq list", [], filter), command("dlq replay", [], filter)),
  );
}

function uncountedNote(uncounted, problem) {
  return uncounted > 0 && note(`The reason of ${plural(uncounted, "letter")} is unknown. ${problem ? sentence(problem) : "They are being read."}`);
}

// reasonsCard sums up one route's letters by reason.
export function reasonsCard({ routes }, route) {
  if (!route.dead_letters) return card("Dead letters", "", note(route.dead_letters === null ? cannotCount : "None is stored."));
  const names = routes.some((other) => other.name === route.id) ? [route.name] : [route.name, route.id];
  const show = ({ routes: stored, problem }) => {
    const mine = names.filter((name) => Object.hasOwn(stored, name));
    const reasons = new Map();
    for (const name of mine) {
      for (const { reason, count: letters } of stored[name].causes) {
        reasons.set(reason, { name, letters: letters + (reasons.get(reason)?.letters ?? 0) });
      }
    }
    const items = [...reasons].map(([reason, { name, letters }]) =>
      html("li", { "data-key": reason }, pair(link(["dead-letters", name], html("code", visible(reason))), count(letters)), bar("bad", letters, route.dead_letters)),
    );
    return [rows(items, ""), uncountedNote(mine.reduce((sum, name) => sum + stored[name].uncounted, 0), problem)];
  };
  return card("Dead letters", `${count(route.dead_letters)} stored`, loaded(loadLetters(), show));
}
