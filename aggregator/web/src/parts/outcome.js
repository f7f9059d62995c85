// How a run is doing, or how it ended, in words.

import { UNKNOWN, duration } from "../core/format.js";

/** @type {Record<string, string>} */
const TONES = { TASK_FINISHED: "good", TASK_KILLED: "", TASK_FAILED: "error", TASK_ERROR: "error" };
const UNDER_WAY = ["", "TASK_STAGING", "TASK_STARTING", "TASK_RUNNING"];

/** `TASK_GONE_BY_OPERATOR` becomes "Gone by operator". @param {string} name */
function plain(name) {
  const words = name.replace(/^(TASK|REASON)_/, "").replaceAll("_", " ");
  return words.charAt(0) + words.slice(1).toLowerCase();
}

/** @param {Api.Run} run @param {string} [taskId] Default: the run's newest task. */
export function taskOf(run, taskId) {
  return run.tasks.findLast((task) => task.task_id === taskId) ?? run.tasks.at(-1);
}

/** @param {Api.Run} run @param {string} [taskId] @returns {{ tone: string, label: string, detail: string }} */
export function outcome(run, taskId) {
  const task = taskOf(run, taskId);
  // A custom executor outlives its tasks, so the end of one says nothing about the run.
  const speaksForRun = run.ended_at !== undefined || task?.task_id === taskId;
  const ended = task && speaksForRun && !UNDER_WAY.includes(task.state) ? task : undefined;
  const exit = ended?.exit_code !== undefined ? `Exit code ${ended.exit_code}`
    : run.executor_exit_code ? `Executor's exit code ${run.executor_exit_code}` : "";
  const why = ended?.message.startsWith("Command exited") && exit ? "" : ended?.message || plain(ended?.reason ?? "");
  const doubt = run.oom_unknown && ended?.state === "TASK_FAILED" && ended.exit_code === 137 ? "Perhaps out of memory" : "";
  const detail = [exit, why, doubt].filter(Boolean).join(" · ");
  if (run.oom_killed && run.ended_at) return { tone: "error", label: "Out of memory", detail };
  if (ended) return { tone: TONES[ended.state] ?? "warning", label: plain(ended.state), detail };
  if (run.ended_at) return run.executor_exit_code ? { tone: "error", label: "Failed", detail } : { tone: "", label: "Ended", detail };
  if (run.agent_silent) return { tone: "warning", label: "Agent silent", detail: "It may have ended since" };
  return { tone: "info", label: "Running", detail: run.oom_killed ? "A process ran out of memory" : "" };
}

/** @param {Api.Run} run */
export function lifeSeconds({ started_at, ended_at }) {
  if (!started_at) return undefined;
  return Math.max(0, (ended_at ? Date.parse(ended_at) : Date.now()) - Date.parse(started_at)) / 1000;
}

/** @param {{ cpu_seconds?: number, cpu_accuracy: string }} figures */
export function cpuTime({ cpu_seconds, cpu_accuracy }) {
  return cpu_seconds === undefined ? UNKNOWN : `${cpu_accuracy === "EXACT" ? "" : "≥ "}${duration(cpu_seconds)}`;
}
