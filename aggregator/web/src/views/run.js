// One run: its outcome, output and charts, and the other attempts. A task's view opens on its newest run, and stays there.

import { call, events, hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { UNKNOWN, bytes, cores, duration, moment, percent } from "../core/format.js";
import { caveat } from "../core/freshness.js";
import { poll } from "../core/poll.js";
import { setting } from "../core/route.js";
import { OutputPanel } from "../output/panel.js";
import { bottlenecksPanel } from "../parts/bottlenecks.js";
import { Heading, Panel, badge, empty, link, withCode } from "../parts/controls.js";
import { cpuTime, lifeOf, lifeSeconds, outcome, peakMemory, taskOf } from "../parts/outcome.js";
import { runTable } from "../parts/run-table.js";
import { Trends } from "../parts/trends.js";

/** @import { Child } from "../core/dom.js" */
/** @typedef {{ selector: Api.Selector, scope: string }} Attempts */

const EVERY_MS = 2000;
/** Of an executor's other tasks. */
const TASKS_NAMED = 12;

/** @param {Api.Selector} selector @param {AbortSignal} signal */
export function runView(selector, signal) {
  const [heading, facts, details] = [new Heading(), new Panel("Summary"), h("div", "stack")];
  const newer = h("p", { class: "offer", role: "status" });
  /** @type {Api.Run | undefined} */
  let shown;
  /** @type {Api.Run | undefined} */
  let offered;
  const showOffer = () => update(newer, offered && [
    `A newer attempt began${offered.started_at ? ` at ${moment(Date.parse(offered.started_at))}` : ""}. `,
    link("Open the newer attempt", { run: offered.container_id, task: taskOf(offered, selector.task) && selector.task }, { file: setting("file") }),
  ]);
  addEventListener("setting:file", showOffer, { signal });
  facts.element.classList.add("summary");
  heading.show(selector.task ?? "Run", [["Cluster", {}]]);

  poll(signal, facts, async (turn) => {
    const named = await findRun(selector, turn).catch(async (error) => {
      // A token can have the right to output without the right to usage.
      if (hasCode(error, "PERMISSION_DENIED")) details.replaceChildren(new OutputPanel(await pinByOutput(selector, turn), signal).element);
      throw error;
    });
    const pinned = shown?.container_id ?? setting("of");
    const isOlder = pinned !== "" && pinned !== named?.container_id;
    const run = isOlder ? ((await findRun({ run: pinned }, turn)) ?? shown ?? named) : named;
    if (!run) {
      facts.show(empty(`No such ${selector.task ? "task" : "run"} is known. It may not have started yet, it may have passed retention, or your token may not see it. This page will show it if it appears.`));
      return EVERY_MS;
    }
    await addEarlierTask(run, selector.task, turn);
    const newest = selector.run ? await newestAttempt(run, selector.task, turn) : named;
    if (!shown) details.replaceChildren(...detailsOf(() => shown ?? run, selector.task, await attemptsOf(run, selector.task, turn), signal));
    const isReplaced = newest !== undefined && newest.container_id !== run.container_id;
    if (!isReplaced) newer.classList.add("late");
    shown = run;
    caveat.label = run.agent_silent ? "Partly stale" : "";
    showHeading(heading, run, selector.task);
    facts.show(verdictOf(run, selector.task), h("dl", "facts", factsOf(run, selector.task)), otherTasks(run, selector.task));
    offered = isReplaced ? newest : undefined;
    showOffer();
    return EVERY_MS;
  });
  return [heading.element, newer, facts.element, details];
}

/** The run that a task's output is read from, so that all later reads and searches are of the same one. @param {Api.Selector} selector @param {AbortSignal} signal */
async function pinByOutput(selector, signal) {
  const run = selector.run ?? setting("of");
  if (run) return { run, task: selector.task };
  try {
    for await (const { start } of events("output/read", { ...selector, tail_bytes: 0 }, signal)) {
      if (start) return { run: start.source.container_id, task: selector.task };
    }
  } catch (error) {
    // The panel meets the same refusal, and tells of it.
    if (signal.aborted || hasCode(error, "UNREACHABLE", "UNAVAILABLE")) throw error;
  }
  return selector;
}

/** A run lists only its newest tasks. @param {Api.Run} run @param {string | undefined} task @param {AbortSignal} signal */
async function addEarlierTask(run, task, signal) {
  if (!task || taskOf(run, task)) return;
  /** @type {{ task?: Api.Task }} */
  const result = await call("result", { run: run.container_id, task, wait_seconds: 0, tail_bytes: 0 }, signal).catch((error) => {
    if (hasCode(error, "PERMISSION_DENIED", "NOT_FOUND")) return {};
    throw error;
  });
  if (result.task) run.tasks.unshift(result.task);
}

/** @param {Api.Selector} selector @param {AbortSignal} signal */
async function findRun(selector, signal) {
  // A container id also matches the containers nested in it.
  /** @type {Api.Runs} */
  const { runs } = await call("runs", { ...selector, page_size: selector.run ? 1000 : 1 }, signal);
  return runs.find((run) => !selector.run || run.container_id === selector.run);
}

/**
 * Schedulers retry under the same task id, the same executor id or only the same app. The attempts are
 * the runs of the narrowest of those that has more than one.
 * @param {Api.Run} run @param {string | undefined} taskId @param {AbortSignal} signal @returns {Promise<Attempts>}
 */
async function attemptsOf(run, taskId, signal) {
  const task = taskOf(run, taskId);
  // The tasks of a task group have one executor between them, and are no attempts of each other.
  const executor = run.parent_container_id ? "" : run.executor_id;
  const scopes = [["task", task?.task_id], ["executor", executor], ["app", task?.app]]
    .filter(([, id]) => id)
    .map(([field = "", id]) => ({ selector: { framework: run.framework_id, [field]: id }, scope: field === "task" ? "this task" : `the ${field} ${id}` }));
  for (const scope of scopes.slice(0, -1)) {
    /** @type {Api.Runs} */
    const { totals } = await call("runs", { ...scope.selector, page_size: 1 }, signal);
    if (totals.runs > 1) return scope;
  }
  return scopes.at(-1) ?? { selector: { run: run.container_id }, scope: "this container" };
}

/**
 * The newest run that began after this one ended. Others of its app that ran beside it are its siblings.
 * @param {Api.Run} run @param {string | undefined} taskId @param {AbortSignal} signal
 */
async function newestAttempt(run, taskId, signal) {
  if (!run.ended_at) return undefined;
  const { selector } = await attemptsOf(run, taskId, signal);
  const newest = await findRun(selector, signal);
  const after = Date.parse((selector.app ? run.ended_at : run.started_at) ?? "");
  return Date.parse(newest?.started_at ?? "") >= after ? newest : undefined;
}

/**
 * @param {() => Api.Run} latest @param {string | undefined} task
 * @param {Attempts} attempts @param {AbortSignal} signal
 */
function detailsOf(latest, task, attempts, signal) {
  const run = latest().container_id;
  const trends = new Trends({ run }, signal, latest);
  return [
    new OutputPanel({ run, task }, signal, outcome(latest(), task).tone === "error" ? "stderr" : "stdout").element,
    bottlenecksPanel(run, signal),
    h("div", "heading", h("h2", {}, "Usage"), trends.picker),
    trends.element,
    runTable({ title: "Attempts", ...attempts, current: run }, signal),
  ];
}

/** @param {Heading} heading @param {Api.Run} run @param {string} [taskId] */
function showHeading(heading, run, taskId) {
  const [task, framework] = [taskOf(run, taskId), run.framework_id];
  /** @type {[string, Api.Selector][]} */
  const trail = [["Cluster", {}], [run.framework_name || framework, { framework }]];
  if (task?.app) trail.push([task.app, { framework, app: task.app }]);
  const isExecutor = !taskId && run.tasks.length !== 1;
  heading.show(isExecutor ? `Executor ${run.executor_id}` : (taskId ?? task?.task_id ?? ""), trail, run.crash_looping && badge("error", "Crash loop"));
}

/** @param {Api.Run} run @param {string} [taskId] */
function verdictOf(run, taskId) {
  const { tone, label, detail } = outcome(run, taskId);
  return h("p", `outcome ${tone}`, h("strong", {}, label), h("span", {}, withCode(detail)));
}

/** Of an executor that has several. The failed ones come first. @param {Api.Run} run @param {string} [taskId] */
function otherTasks(run, taskId) {
  const hasFailed = (/** @type {Api.Task} */ task) => Number(task.outcome?.failed ?? false);
  const others = run.tasks.filter((task) => task.task_id !== taskId).reverse().sort((a, b) => hasFailed(b) - hasFailed(a));
  return run.tasks.length > 1 && h("p", "about tasks", h("span", "muted", "Tasks of this executor"),
    others.slice(0, TASKS_NAMED).map(({ task_id }) =>
      link(`${task_id} (${outcome(run, task_id).label.toLowerCase()})`, { run: run.container_id, task: task_id })),
    others.length > TASKS_NAMED && h("span", "muted", "and more"));
}

/** @param {Api.Run} run @param {string} [taskId] */
function factsOf(run, taskId) {
  const task = taskOf(run, taskId);
  /** @param {string} term @param {Child | Child[]} value @param {Child} [detail] */
  const fact = (term, value, detail) => h("div", {}, h("dt", {}, term), h("dd", {}, value), h("dd", "detail", detail));
  const life = lifeOf(run, taskId ? task : undefined);
  const labels = Object.entries(task?.labels ?? {}).map(([key, value]) => badge("", `${key}=${value}`));
  return [
    fact(life.ended_at ? "Ran for" : run.agent_silent ? "Since its start" : "Running for", duration(lifeSeconds(life)), life.started_at && `from ${moment(Date.parse(life.started_at))}`),
    fact("CPU time", cpuTime(run), run.allocated_cpus !== undefined && `${percent(run.cpu_percent_of_allocated)} of ${cores(run.allocated_cpus)}`),
    fact("Peak memory", peakMemory(run), [
      run.allocated_memory_bytes !== undefined && `of ${bytes(run.allocated_memory_bytes)} allocated`,
      run.peak_is_lower_bound && "only sampled, so it may have been higher",
    ].filter(Boolean).join("; ")),
    fact("Agent", link(run.hostname || run.agent_id, { agent: run.agent_id }), run.role && `role ${run.role}`),
    fact("Run", link(run.container_id, { run: run.container_id }), run.tasks.length > 1 && "shared by several tasks"),
    fact("Name", task?.name || UNKNOWN, h("span", "labels", labels)),
  ];
}
