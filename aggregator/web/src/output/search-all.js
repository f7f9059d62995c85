// Searches the output of all tasks: when the lines came, which tasks printed them, and the newest of them.

import { h, update } from "../core/dom.js";
import { LAST, LAST_OPTIONS, count, moment, number } from "../core/format.js";
import { turns } from "../core/poll.js";
import { href } from "../core/route.js";
import { Panel, bar, button, choice, link, warnings } from "../parts/controls.js";
import { histogram } from "../parts/histogram.js";
import { excerpt, patternOf, searchPages } from "./matches.js";

/** @import { Query } from "../core/api.js" */

const PAGE_LINES = 50;
const TASKS_RANKED = 6;
/** The finest step that counts are asked for in. @type {Record<string, number>} */
const STEP_SECONDS = { "1h": 10, "12h": 30, "24h": 60, "7d": 300, all: 3600 };

/** @param {string} words @param {AbortSignal} signal */
export function outputSearch(words, signal) {
  const period = choice({ name: "since", label: "Period", options: { ...LAST_OPTIONS, all: "All" }, fallback: "24h" }, () => search());
  const [panel, nextTurn] = [new Panel("Output", period.element), turns(signal)];
  panel.element.classList.add("search");

  const search = () => {
    const [turn, since] = [nextTurn(), period.value()];
    const query = { ...patternOf(words), since: since === "all" ? undefined : since };
    const [counts, lines] = [h("div"), h("div")];
    const report = (/** @type {unknown} */ error = undefined) => turn.aborted || panel.report(error);
    panel.body.replaceChildren(counts, lines);
    panel.report();
    update(panel.subtitle, "Searching…");
    countLines(query, since, { counts, status: panel.subtitle }, turn).catch((error) => {
      if (!turn.aborted) update(panel.subtitle, "The search stopped before its end.");
      report(error);
    });
    listLines(query, lines, turn, report);
  };
  search();
  return panel.element;
}

/** @param {Query} query @param {string} since @param {{ counts: Element, status: Element }} places @param {AbortSignal} signal */
async function countLines(query, since, { counts, status }, signal) {
  /** @type {[Map<number, number>, Map<string, { source: Api.Source, lines: number }>, Set<string>]} */
  const [byTime, byRun, missing] = [new Map(), new Map(), new Set()];
  let [total, first] = [0, Infinity];
  for await (const page of searchPages({ ...query, count: true, step_seconds: STEP_SECONDS[since] }, signal)) {
    for (const { time, count } of page.counts_by_time) byTime.set(Date.parse(time), (byTime.get(Date.parse(time)) ?? 0) + count);
    for (const { source, count, first_time } of page.counts) {
      byRun.set(source.container_id, { source, lines: (byRun.get(source.container_id)?.lines ?? 0) + count });
      [total, first] = [total + count, Math.min(first, Date.parse(first_time))];
    }
    total += page.count_left_out;
    page.not_searched.forEach(({ summary }) => missing.add(summary));

    const found = total ? `${count(total, "line")} of ${count(byRun.size, "run")}` : "No line matches";
    const progress = page.searched_back_to ? `, back to ${moment(Date.parse(page.searched_back_to))}` : "";
    update(status, page.next_page_token ? `${found} so far${progress}…` : `${found} in ${LAST[since] ?? "all that is archived"}`);
    const most = [...byRun.values()].sort((a, b) => b.lines - a.lines).slice(0, TASKS_RANKED);
    update(counts,
      total > 0 && h("div", "counts",
        h("div", {}, h("h3", {}, `Over time, from the first at ${moment(first)}`), histogram(byTime, STEP_SECONDS[since] * 1000)),
        h("div", {}, h("h3", {}, "Tasks with the most"), h("ol", "ranked", most.map(({ source, lines }) =>
          h("li", {}, link(nameOf(source), { run: source.container_id }, { file: source.file }), h("span", {}, number(lines)), bar({ used: lines }, most[0].lines)))))),
      warnings([...missing]));
  }
}

/** @param {Query} query @param {Element} place @param {AbortSignal} signal @param {(error?: unknown) => void} report */
function listLines(query, place, signal, report) {
  const list = h("div", "matches");
  let token = "";
  const load = async () => {
    const wanted = list.children.length + PAGE_LINES;
    more.disabled = true;
    try {
      for await (const page of searchPages({ ...query, page_size: PAGE_LINES }, signal, token)) {
        list.append(...page.matches.map(matchLink));
        token = page.next_page_token;
        more.hidden = !token || !list.children.length;
        if (list.children.length >= wanted) break;
      }
    } finally {
      more.disabled = false;
    }
  };
  const more = button("Show more", () => load().then(() => report(), report), "more");
  more.hidden = true;
  place.append(list, more);
  load().catch(report);
}

/** @param {Api.Match} match */
function matchLink(match) {
  const { element, found } = excerpt(match);
  const { source, offset, time } = match;
  return h("a", { href: href({ run: source.container_id }, { file: source.file, at: offset, mark: found }) },
    h("span", "time", moment(Date.parse(time))),
    h("span", { class: "task", title: `${nameOf(source)} · ${source.file}` }, nameOf(source)),
    element);
}

/** @param {Api.Source} source */
function nameOf({ task_id, executor_id }) {
  return task_id || `Executor ${executor_id}`;
}
