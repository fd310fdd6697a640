// Polls the worker, and shows the view that the address names. Start here.

import { addressOf, currentAddress } from "./address.js";
import { fetchJSON, forgetAnswers, whenAnswered } from "./data.js";
import { deadLettersView } from "./deadletters.js";
import { byId, html, patch } from "./dom.js";
import { moment } from "./format.js";
import { keyView } from "./key.js";
import { attentionView, mostPressing, showOverview } from "./overview.js";
import { note } from "./parts.js";
import { routeView } from "./route.js";
import { searchView } from "./search.js";

const pollEvery = 1_000;
// Figures older than this are marked as stale, although a request is still under way.
const staleAfter = 8_000;

// Each view takes the overview and the rest of its address, and returns its nodes.
const views = new Map([
  ["route", routeView],
  ["key", keyView],
  ["dead-letters", deadLettersView],
  ["search", searchView],
  ["attention", attentionView],
]);

let overview;
let heardAt;

function show() {
  if (!overview) return;
  if (!views.has(currentAddress()[0]) && overview.routes.length) {
    // The choice goes into the address, so that a reload or a shared link shows the same route.
    history.replaceState(null, "", addressOf("route", mostPressing(overview).id));
  }
  const [name, ...args] = currentAddress();
  const view = views.get(name) ?? (() => html("section.card.wide", html("h2", "No routes"), note("No worker that answered has a route.")));
  byId("main").hidden = false;
  showOverview(overview, name, args[0]);
  // Keyed by its subject, so that nothing of one route or key is left over another's figures.
  patch(byId("view"), html("div.cards", { "data-key": addressOf(name ?? "", args[0] ?? "", name === "key" ? args[1] : "") }, view(overview, ...args)));
}

function showLink(live) {
  byId("link").className = `badge dot ${live ? "good" : "bad"}`;
  patch(byId("link"), live ? "live" : "no answer");
  byId("main").classList.toggle("stale", !live);
  byId("lost").hidden = live;
  patch(byId("lost"), !live && `The worker does not answer.${heardAt ? ` These figures are from ${moment(heardAt)}.` : ""} Trying again.`);
}

async function poll() {
  if (document.hidden && overview) return setTimeout(poll, pollEvery);
  const overdue = setTimeout(() => showLink(false), staleAfter);
  const fresh = await fetchJSON("api/status").catch(() => null);
  clearTimeout(overdue);
  setTimeout(poll, pollEvery);
  showLink(fresh !== null);
  if (!fresh) return;
  overview = fresh;
  heardAt = Date.now();
  show();
}

function showAfresh() {
  forgetAnswers();
  show();
}

async function copy(button) {
  const code = button.previousElementSibling;
  getSelection().selectAllChildren(code);
  // The clipboard exists only on localhost and HTTPS. Elsewhere the text is left selected.
  const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
  patch(byId("said"), copied ? "Copied." : "The command is selected: copy it with your keyboard.");
  setTimeout(() => patch(byId("said")), 2_500);
}

addEventListener("hashchange", () => {
  showAfresh();
  if (document.activeElement === document.body) byId("view").focus({ preventScroll: true });
  // On a phone the view lies below the list of routes.
  const { top } = byId("view").getBoundingClientRect();
  if (top < 0 || matchMedia("(max-width: 720px)").matches) byId("view").scrollIntoView();
});
addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.matches(".refresh")) showAfresh();
  if (target.matches("#skip")) byId("view").focus();
});
byId("search").addEventListener("submit", (event) => {
  event.preventDefault();
  const query = byId("query").value.trim();
  if (!query) return;
  location.hash = addressOf("search", query);
  showAfresh();
});
byId("filter").addEventListener("input", show);
whenAnswered(show);
poll();
