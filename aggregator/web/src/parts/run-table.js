// Runs side by side: how each ended, and what it used.

import { callPages } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { UNKNOWN, bytes, count, duration, moment, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { setting } from "../core/route.js";
import { Panel, badge, bar, button, choice, empty, isBeingPicked, link, searchField, table } from "./controls.js";
import { cpuTime, lifeSeconds, outcome, taskOf } from "./outcome.js";

const EVERY_MS = 3000;
const FIRST_ROWS = 8;
const MORE_ROWS = 50;

/**
 * @param {{ title: string, selector: Api.Selector, scope?: string, current?: string }} runs
 *   `scope` says whose runs they are, and `current` is the container id of the one on show.
 * @param {AbortSignal} signal
 */
export function runTable({ title, selector, scope, current }, signal) {
  let shown = FIRST_ROWS;
  const showMore = () => {
    shown += MORE_ROWS;
    void refresh();
  };
  const options = { all: "All", live: "Live", ended: "Ended" };
  const state = choice({ name: "runs", label: "Runs to show", options }, () => refresh());
  // Every field then matches as a prefix, which is harmless only for framework ids: they are of one length.
  const canSearch = Object.keys(selector).join() === "framework";
  const panel = new Panel(title, canSearch && searchField("run-find", "Task id starts with", () => refresh()), state.element);
  let drawn = "";

  const refresh = poll(signal, panel, async (signal) => {
    const prefix = canSearch && setting("run-find").trim();
    const live = state.value() === "all" ? undefined : state.value() === "live";
    const query = { ...selector, live, ...(prefix && { task: prefix, match_prefixes: true }) };
    const asked = JSON.stringify([query, shown]);
    if (asked === drawn && isBeingPicked(panel.body)) return EVERY_MS;
    /** @type {Api.Runs} */
    const { runs, totals, crash_loops, next_page_token } = await callPages("runs", query, signal, { list: "runs", most: shown, pageSize: 1000 });
    drawn = asked;
    const summary = [
      count(totals.runs, "run") + (scope ? ` of ${scope}` : ""),
      totals.failed_runs > 0 && `${number(totals.failed_runs)} failed`,
      totals.cpu_seconds !== undefined && `${cpuTime(totals)} of CPU in all`,
      totals.peak_rss_bytes !== undefined && `peak ${bytes(totals.peak_rss_bytes)}`,
      totals.partial && "older runs are not counted",
    ];
    const headings = ["Task", "Outcome", "Started", "Ran for", "CPU time", "Peak memory"];
    update(panel.subtitle, totals.runs > 0 && summary.filter(Boolean).join(" · "));
    panel.show(
      h("div", {}, crash_loops.map(crashLoop)),
      runs.length ? table(headings, rows(runs, current), "runs") : empty(prefix || live !== undefined ? "No run matches." : "Nothing has run yet."),
      next_page_token !== "" && button("Show more", showMore, "more"),
    );
    return EVERY_MS;
  });
  return panel.element;
}

/** @param {Api.Runs["crash_loops"][number]} loop */
function crashLoop({ executor_id, app, failures }) {
  const who = executor_id ? `Executor ${executor_id}` : `App ${app}`;
  return h("p", "problem", h("strong", {}, "Crash loop. "), `${who} failed ${count(failures, "time")} in the last ten minutes.`);
}

/** @param {Api.Run[]} runs @param {string} [current] */
function rows(runs, current) {
  /** @param {(run: Api.Run) => number | undefined} size @param {(run: Api.Run) => string} words */
  const column = (size, words) => {
    const largest = Math.max(...runs.map((run) => size(run) ?? 0));
    return (/** @type {Api.Run} */ run) => h("td", {}, words(run), bar({ used: size(run) }, largest));
  };
  const figures = [
    column(lifeSeconds, (run) => duration(lifeSeconds(run))),
    column((run) => run.cpu_seconds, cpuTime),
    column((run) => run.peak_rss_bytes, (run) => bytes(run.peak_rss_bytes)),
  ];
  return runs.map((run) => {
    const { tone, label, detail } = outcome(run);
    const name = link(taskOf(run)?.task_id ?? `Executor ${run.executor_id}`, { run: run.container_id });
    return h("tr", { "aria-current": run.container_id === current && "true" },
      h("th", { scope: "row" }, name, h("span", "detail", run.hostname)),
      h("td", "words", badge(tone, label), h("span", { class: "detail", title: detail }, detail)),
      h("td", {}, run.started_at ? moment(Date.parse(run.started_at)) : UNKNOWN),
      figures.map((cell) => cell(run)));
  });
}
