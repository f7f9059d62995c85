// Runs side by side: how each ended, and what it used.

import { callPages } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { UNKNOWN, count, duration, moment, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { saveSetting, setting } from "../core/route.js";
import { Panel, badge, bar, button, choice, empty, isBeingPicked, link, searchField, table } from "./controls.js";
import { addressOf, cpuTime, lifeOf, lifeSeconds, outcome, peakBytes, peakMemory, taskOf } from "./outcome.js";

const EVERY_MS = 3000;
const FIRST_ROWS = 8;
const MORE_ROWS = 50;
const MAX_ROWS = 5000;
/** @type {Record<string, { live?: boolean, failed?: boolean }>} */
const STATES = { all: {}, live: { live: true }, ended: { live: false }, failed: { failed: true } };

/**
 * @param {object} runs
 * @param {string} runs.title
 * @param {Api.Selector} runs.selector
 * @param {{ failed: true, since: string, cause?: string }} [runs.only] In place of the reader's choice of states.
 * @param {string} [runs.scope] Says whose runs they are.
 * @param {string} [runs.current] The container id of the attempt on show. The runs are then numbered, unless they only share an app.
 * @param {AbortSignal} signal
 */
export function runTable({ title, selector, only, scope, current }, signal) {
  const shown = () => Math.min(MAX_ROWS, Math.max(Math.floor(Number(setting("rows"))) || 0, only ? MORE_ROWS : FIRST_ROWS));
  const showMore = () => {
    saveSetting("rows", String(shown() + MORE_ROWS));
    void refresh();
  };
  const options = { all: "All", live: "Live", ended: "Ended", failed: "Failed" };
  const state = choice({ name: "runs", label: "Runs to show", options }, () => refresh());
  // Every field then matches as a prefix, which is harmless only for framework ids: they are of one length.
  const canSearch = !only && Object.keys(selector).join() === "framework";
  const panel = new Panel(title, canSearch && searchField("run-find", "Task id starts with", () => refresh()), !only && state.element);
  let drawn = "";
  /** @type {{ run: Api.Run, number: number }[]} */
  let listed = [];

  const refresh = poll(signal, panel, async (signal) => {
    const prefix = canSearch && setting("run-find").trim();
    const filter = only ?? STATES[state.value()];
    const query = { ...selector, ...filter, ...(prefix && { task: prefix, match_prefixes: true }) };
    const asked = JSON.stringify([query, shown(), setting("file")]);
    /** @type {Api.Runs} */
    const { runs, totals, crash_loops, next_page_token } = await callPages("runs", query, signal, { list: "runs", most: shown(), pageSize: 1000 });
    const isWanted = (/** @type {Api.Task} */ task) =>
      (prefix ? task.task_id.startsWith(prefix) : !selector.task || task.task_id === selector.task) &&
      (!selector.app || task.app === selector.app) && (!filter.failed || task.outcome?.failed === true);
    // Rows that are held keep their places, and still get their new figures.
    const isHeld = asked === drawn && isBeingPicked(panel.body);
    const fresh = new Map(runs.map((run, index) => [run.container_id, { run, number: totals.runs - index }]));
    listed = isHeld ? listed.map((row) => fresh.get(row.run.container_id) ?? row) : [...fresh.values()];
    drawn = asked;
    const areAttempts = !selector.app || (!next_page_token && new Set(runs.map((run) => taskOf(run)?.task_id)).size === 1);
    const isNumbered = current !== undefined && areAttempts && filter === STATES.all && !totals.partial;
    const summary = [
      count(totals.runs, "run") + (scope ? ` of ${scope}` : ""),
      !filter.failed && totals.failed_runs > 0 && `${number(totals.failed_runs)} failed`,
      totals.cpu_seconds !== undefined && `${cpuTime(totals)} of CPU in all`,
      totals.partial && "older runs are not counted",
    ];
    const headings = ["Task", "Outcome", "Started", "Ran for", "CPU time", "Peak memory"];
    update(panel.subtitle, totals.runs > 0 && summary.filter(Boolean).join(" · "));
    panel.show(
      h("div", {}, crash_loops.map(crashLoop)),
      listed.length ? table(headings, rows(listed, { isWanted, isNumbered, current }), "runs") : empty(prefix || filter !== STATES.all ? "No run matches." : "No run is known."),
      next_page_token !== "" && shown() < MAX_ROWS && button("Show more", showMore, "more"),
    );
    return EVERY_MS;
  });
  if (current) addEventListener("setting:file", () => refresh(), { signal });
  return panel.element;
}

/** @param {Api.Runs["crash_loops"][number]} loop */
function crashLoop({ executor_id, app, failures }) {
  const who = executor_id ? `Executor ${executor_id}` : `App ${app}`;
  return h("p", "problem", h("strong", {}, "Crash loop. "), `${who} failed ${count(failures, "time")} in the last ten minutes.`);
}

/**
 * @param {{ run: Api.Run, number: number }[]} listed
 * @param {{ isWanted: (task: Api.Task) => boolean, isNumbered: boolean, current?: string }} view
 */
function rows(listed, { isWanted, isNumbered, current }) {
  /** @param {(run: Api.Run) => number | undefined} size @param {(run: Api.Run) => string} words */
  const column = (size, words) => {
    const largest = Math.max(...listed.map(({ run }) => size(run) ?? 0));
    return (/** @type {Api.Run} */ run) => h("td", {}, words(run), bar({ used: size(run) }, largest));
  };
  const life = (/** @type {Api.Run} */ run) => lifeOf(run, run.tasks.findLast(isWanted));
  const figures = [
    column((run) => lifeSeconds(life(run)), (run) => duration(lifeSeconds(life(run)))),
    column((run) => run.cpu_seconds, cpuTime),
    column(peakBytes, peakMemory),
  ];
  // From one attempt to the next, the reader keeps the file and the rows.
  const place = current ? Object.fromEntries(["file", "rows", "runs", "search"].map((name) => [name, setting(name)])) : {};
  return listed.map(({ run, number }) => {
    const task = run.tasks.findLast(isWanted);
    const { tone, label, detail } = outcome(run, task?.task_id);
    const { started_at } = life(run);
    const name = link(task?.task_id ?? `Executor ${run.executor_id}`, addressOf(run, task), place);
    return h("tr", { "aria-current": run.container_id === current && "true" },
      h("th", { scope: "row" }, name, h("span", "detail", isNumbered && `Attempt ${number} · `, run.hostname)),
      h("td", "words", badge(tone, label), h("span", { class: "detail", title: detail }, detail)),
      h("td", {}, started_at ? moment(Date.parse(started_at)) : UNKNOWN),
      figures.map((cell) => cell(run)));
  });
}
