// What has a name or an id like the words that were typed, and which tasks printed them.

import { call, callPages, hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { moment, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { href, setting } from "../core/route.js";
import { outputSearch } from "../output/search-all.js";
import { Heading, Panel, badge, empty, link } from "../parts/controls.js";
import { addressOf, outcome, taskOf } from "../parts/outcome.js";

/** @import { Child } from "../core/dom.js" */
/** @typedef {{ kind: string, name: string, target: Api.Selector, about?: Child[] }} Hit */

const HITS_OF_A_KIND = 8;
const KINDS = ["Framework", "App", "Agent", "Task", "Run"];
/** Runs that are fetched for each field that the words may begin, and recent runs in which any part of a name is sought. */
const RUNS = { byPrefix: 50, recent: 1000 };
const MAX_ROWS = 50_000;

/** @param {AbortSignal} signal */
export function findView(signal) {
  const [words, heading, names] = [setting("q").trim(), new Heading(), new Panel("Names and ids")];
  heading.show(words ? `Results for “${words}”` : "Find", []);
  if (!words) return [heading.element, h("div", "panel", empty("Type an id, a name or a line of output into the field above."))];

  poll(signal, names, async (signal) => {
    const hits = await findHits(words, signal);
    const byKind = Map.groupBy(hits, (hit) => hit.kind);
    const shown = KINDS.flatMap((kind) => byKind.get(kind)?.slice(0, HITS_OF_A_KIND) ?? []);
    const isExact = (/** @type {Hit} */ hit) => Number(hit.name === words);
    update(names.subtitle, !hits.length ? "No task, run, app, framework or agent matches" : hits.length > shown.length && `${number(shown.length)} are shown; type more to narrow them`);
    names.show(h("ul", "hits", shown.sort((a, b) => isExact(b) - isExact(a)).map(({ kind, name, target, about = [] }) =>
      h("li", {}, h("span", "kind", kind), link(name, target), h("span", "aside", about)))));
    return Infinity;
  });
  return [heading.element, names.element, outputSearch(words, signal)];
}

/**
 * The start of an id or a name is sought among all stored runs. Any part of one is sought among what runs now or ran lately.
 * @param {string} words @param {AbortSignal} signal @returns {Promise<Hit[]>} Exact ones come first.
 */
async function findHits(words, signal) {
  const has = (/** @type {string[]} */ ...texts) => texts.some((text) => text.toLowerCase().includes(words.toLowerCase()));
  /** @returns {Promise<Api.Runs>} */
  const runs = (/** @type {import("../core/api.js").Query} */ query) => call("runs", query, signal);
  /** @returns {Promise<Api.UsageRow[]>} */
  const rows = (/** @type {string} */ group_by) =>
    callPages("usage", { group_by }, signal, { list: "rows", most: MAX_ROWS, pageSize: 5000 }).then((usage) => usage.rows);
  // What is too long for an id can still be a line of output.
  const orNone = (/** @type {unknown} */ error) => (hasCode(error, "INVALID_ARGUMENT") ? [] : Promise.reject(error));
  const byId = (/** @type {import("../core/api.js").Query} */ query) => runs({ ...query, page_size: RUNS.byPrefix }).then((found) => found.runs, orNone);

  // An idle agent is in no row of usage, and a limited token is refused the list of agents.
  /** @type {Promise<Api.Agent[]>} */
  const known = callPages("cluster", {}, signal, { list: "agents", most: MAX_ROWS, pageSize: 2500 })
    .then((cluster) => cluster.agents, (error) => (hasCode(error, "PERMISSION_DENIED") ? [] : Promise.reject(error)));

  const [recent, frameworks, apps, agents, ...named] = await Promise.all([
    runs({ page_size: RUNS.recent, group_by: "framework,app" }), rows("framework"), rows("framework,app"), known,
    byId({ task: words }),
    ...["task", "run", "executor", "app", "framework", "agent"].map((field) => byId({ [field]: words, match_prefixes: true })),
  ]);
  const found = [...named.flat(), ...recent.runs];
  // A run lists only its newest tasks, so one that matched by an earlier task does not name it.
  const earlier = named[0].filter((run) => !taskOf(run, words)).map((run) => ({ kind: "Task", name: words, target: { run: run.container_id, task: words }, about: [run.framework_name] }));

  /** @type {(id: string, name: string) => Hit[]} */
  const framework = (id, name) => (has(name) || id.startsWith(words) ? [{ kind: "Framework", name: name || id, target: { framework: id }, about: [id] }] : []);
  /** @type {(id: string, name: string) => Hit[]} */
  const agent = (id, name) => (has(name) || id.startsWith(words) ? [{ kind: "Agent", name: name || id, target: { agent: id } }] : []);
  /** @type {(framework: string, frameworkName: string, name: string) => Hit[]} */
  const app = (framework, frameworkName, name) => (has(name) ? [{ kind: "App", name, target: { framework, app: name }, about: [frameworkName] }] : []);
  const hits = [
    ...earlier,
    ...frameworks.flatMap(({ key, name }) => framework(key.framework_id, name)),
    ...agents.flatMap(({ agent_id, hostname }) => agent(agent_id, hostname)),
    ...[...apps, ...recent.groups].flatMap(({ key, framework_name }) => [...framework(key.framework_id, framework_name), ...app(key.framework_id, framework_name, key.app)]),
    ...found.flatMap((run) => [
      ...framework(run.framework_id, run.framework_name),
      ...agent(run.agent_id, run.hostname),
      ...run.tasks.flatMap((task) => app(run.framework_id, run.framework_name, task.app)),
      ...runHits(run, words, has),
    ]),
  ];
  const distinct = [...Map.groupBy(hits, (hit) => href(hit.target)).values()].map(([first]) => first);
  return distinct.sort((a, b) => Number(b.name === words) - Number(a.name === words));
}

/** @param {Api.Run} run @param {string} words @param {(...texts: string[]) => boolean} has @returns {Hit[]} */
function runHits(run, words, has) {
  const about = (/** @type {string | undefined} */ taskId) => {
    const { tone, label } = outcome(run, taskId);
    return [badge(tone, label), [run.framework_name, run.hostname, run.started_at && moment(Date.parse(run.started_at))].filter(Boolean).join(" · ")];
  };
  const tasks = run.tasks.filter((task) => has(task.task_id, task.name)).reverse();
  if (tasks.length) return tasks.map((task) => ({ kind: "Task", name: task.task_id, target: addressOf(run, task), about: about(task.task_id) }));
  const name = [run.container_id, run.executor_id].find((id) => id.startsWith(words));
  return name ? [{ kind: "Run", name, target: addressOf(run), about: about(undefined) }] : [];
}
