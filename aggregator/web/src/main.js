// The frame around every view: routing, the field that finds things, the theme and signing in.

import { connection, token } from "./core/api.js";
import { learnWhatIsMadeUp, madeUp } from "./core/demo.js";
import { moment } from "./core/format.js";
import { turns } from "./core/poll.js";
import { currentRoute, differsOnlyInRange, pageHref, setting } from "./core/route.js";
import { showStatusIn } from "./parts/status.js";
import { clusterView } from "./views/cluster.js";
import { costView } from "./views/cost.js";
import { failuresView } from "./views/failures.js";
import { findView } from "./views/find.js";
import { groupView } from "./views/group.js";
import { notFoundView, signInView } from "./views/notices.js";
import { rankingView } from "./views/ranking.js";
import { runView } from "./views/run.js";

const THEME_KEY = "sidelight-theme";

/** @type {Record<string, (selector: Api.Selector, signal: AbortSignal) => Node[]>} */
const VIEWS = {
  cluster: (_, signal) => clusterView(signal),
  failures: (_, signal) => failuresView(signal),
  apps: (_, signal) => rankingView("app", signal),
  agents: (_, signal) => rankingView("agent", signal),
  cost: (_, signal) => costView(signal),
  find: (_, signal) => findView(signal),
  framework: groupView,
  app: groupView,
  agent: groupView,
  task: runView,
  run: runView,
};

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const [view, sections, find, theme, signOut, demo] = ["view", "sections", "find", "theme", "sign-out", "demo"].map(byId);
const words = /** @type {HTMLInputElement} */ (byId("find-words"));
const status = showStatusIn(byId("connection"), byId("outage"));
const nextView = turns(new AbortController().signal);

/** @param {Node[]} content @param {boolean} isSignedOut */
function show(content, isSignedOut = false) {
  view.replaceChildren(...content);
  signOut.hidden = !token.get();
  sections.hidden = find.hidden = isSignedOut;
  status.reset(isSignedOut);
  scrollTo(0, 0);
  /** @type {HTMLElement | null} */ (view.querySelector("[autofocus]") ?? view.querySelector("h1"))?.focus({ preventScroll: true });
}

function showRoute() {
  const [signal, route] = [nextView(), currentRoute()];
  const section = route?.view === "cluster" ? "#/" : `#/${route?.view}`;
  for (const link of sections.children) link.ariaCurrent = link.getAttribute("href") === section ? "page" : null;
  words.value = route?.view === "find" ? setting("q") : "";
  show(route ? VIEWS[route.view](route.selector, signal) : notFoundView());
}

/** @param {boolean} wasRefused */
function showSignIn(wasRefused) {
  nextView();
  token.forget();
  show(signInView(wasRefused, showRoute), true);
}

find.addEventListener("submit", (event) => {
  event.preventDefault();
  const address = pageHref("find", { q: words.value.trim() });
  if (address === location.hash) showRoute();
  else if (words.value.trim()) location.hash = address;
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  words.select();
  words.focus();
});

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function applyTheme() {
  const chosen = localStorage.getItem(THEME_KEY) ?? (systemIsDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = chosen;
  theme.textContent = chosen === "dark" ? "Light theme" : "Dark theme";
  dispatchEvent(new Event("themechange"));
}

theme.addEventListener("click", () => {
  const wantsDark = document.documentElement.dataset.theme !== "dark";
  // Choosing what the system has goes back to following the system.
  if (wantsDark === systemIsDark.matches) localStorage.removeItem(THEME_KEY);
  else localStorage.setItem(THEME_KEY, wantsDark ? "dark" : "light");
  applyTheme();
});
systemIsDark.addEventListener("change", applyTheme);
signOut.addEventListener("click", () => showSignIn(false));
connection.addEventListener("refused", () => showSignIn(token.get() !== null));

applyTheme();
await learnWhatIsMadeUp();
demo.hidden = !madeUp.untilMs;
demo.textContent = `This is the demo. Its prices are made up, and its history is made up before ${moment(madeUp.untilMs, false)}.`;
addEventListener("hashchange", ({ oldURL, newURL }) => {
  if (differsOnlyInRange(oldURL, newURL)) dispatchEvent(new Event("rangechange"));
  else showRoute();
});
showRoute();
