// How a run is doing, or how it ended, in words.

import { UNKNOWN, bytes, duration } from "../core/format.js";

/** @type {Record<string, string>} */
const CAUSES = {
  CAUSE_SUCCEEDED: "Finished",
  CAUSE_EXIT_CODE: "Exit code",
  CAUSE_SIGNAL: "Signal",
  CAUSE_OUT_OF_MEMORY: "Out of memory",
  CAUSE_DISK_LIMIT: "Disk limit",
  CAUSE_HEALTH_CHECK: "Health check",
  CAUSE_FETCH_FAILED: "Fetch failed",
  CAUSE_LAUNCH_FAILED: "Launch failed",
  CAUSE_KILLED: "Killed",
  CAUSE_AGENT_LOST: "Agent lost",
  CAUSE_REJECTED: "Rejected",
};

/** @param {string} cause */
export function causeName(cause) {
  return Object.hasOwn(CAUSES, cause) ? CAUSES[cause] : "Unknown cause";
}

/** A task that was asked for by id is never replaced by another. @param {Api.Run} run @param {string} [taskId] Default: the newest. */
export function taskOf(run, taskId) {
  return run.tasks.findLast((task) => !taskId || task.task_id === taskId);
}

/** The address of a run, or of one of its several tasks. @param {Api.Run} run @param {Api.Task} [task] @returns {Api.Selector} */
export function addressOf(run, task) {
  return { run: run.container_id, task: run.tasks.length > 1 ? task?.task_id : undefined };
}

/** @param {Api.Run} run @param {string} [taskId] @returns {{ tone: string, label: string, detail: string }} */
export function outcome(run, taskId) {
  const task = taskId ? taskOf(run, taskId) : undefined;
  // A custom executor outlives its tasks, so the end of one says nothing about the run.
  const speaksForRun = run.tasks.length <= 1 || (run.ended_at !== undefined && !task);
  const known = task?.outcome ?? (speaksForRun && (task || !taskId || !run.tasks.length) ? run.outcome : undefined);
  if (known) {
    const isPlain = known.cause === "CAUSE_EXIT_CODE" || !Object.hasOwn(CAUSES, known.cause);
    const label = isPlain ? (known.failed ? "Failed" : "Ended") : causeName(known.cause);
    return { tone: known.failed ? "error" : known.cause === "CAUSE_SUCCEEDED" ? "good" : "", label, detail: known.summary };
  }
  if (taskId && !task) return { tone: "", label: "Not known", detail: "`sidelight explain` can tell how this task ended." };
  if (run.ended_at) return { tone: "", label: "Ended", detail: "" };
  if (run.agent_silent) return { tone: "warning", label: "Agent silent", detail: "Its agent has stopped reporting, so it may have ended since." };
  return { tone: "info", label: "Running", detail: run.oom_killed ? "One of its processes ran out of memory." : "" };
}

/** The working set where that is known, and otherwise RSS. @param {Api.Run} run */
export function peakBytes(run) {
  return run.peak_working_set_bytes ?? run.peak_rss_bytes;
}

/** @param {Api.Run} run */
export function peakMemory(run) {
  return `${run.peak_is_lower_bound ? "≥ " : ""}${bytes(peakBytes(run))}`;
}

/** A task that shares its executor has a start and an end of its own. @param {Api.Run} run @param {Api.Task} [task] @returns {Api.Life} */
export function lifeOf(run, task) {
  return task && run.tasks.length > 1 ? { started_at: task.started_at, ended_at: task.ended_at ?? run.ended_at } : run;
}

/** @param {Api.Life} life */
export function lifeSeconds({ started_at, ended_at }) {
  if (!started_at) return undefined;
  return Math.max(0, (ended_at ? Date.parse(ended_at) : Date.now()) - Date.parse(started_at)) / 1000;
}

/** @param {{ cpu_seconds?: number, cpu_accuracy: string }} figures */
export function cpuTime({ cpu_seconds, cpu_accuracy }) {
  return cpu_seconds === undefined ? UNKNOWN : `${cpu_accuracy === "EXACT" ? "" : "≥ "}${duration(cpu_seconds)}`;
}
