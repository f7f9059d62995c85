// The charts of CPU and memory for a selection, with their time range and forecast.

import { call, hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { RESOURCES, RESOURCE_NAMES, duration, moment, percent } from "../core/format.js";
import { poll } from "../core/poll.js";
import { saveSetting, setting } from "../core/route.js";
import { Chart } from "./chart.js";
import { choice, explain } from "./controls.js";

/** @import { Step } from "./plot.js" */

/** How many seconds each range's forecast looks ahead. @type {Record<string, number>} */
const HORIZONS = { "15m": 600, "1h": 900, "6h": 3600, "24h": 14_400, "7d": 21_600, "30d": 86_400 };
const DEFAULT_RANGE = "6h";
const HISTORY_EVERY_MS = { least: 2000, most: 60_000 };
const FORECAST_EVERY_MS = 60_000;
const SHORTEST_ZOOM_MS = 10_000;

export class Trends {
  /** @type {Api.History | undefined} */
  #history;
  /** @type {Partial<Record<Api.Resource, Api.Forecast | string>>} A string says why there is none. */
  #forecasts = {};
  #zoomed = h("span", "muted");
  #run;
  #charts;
  #range;
  #reloads;

  /**
   * @param {Api.Selector} selector
   * @param {AbortSignal} signal
   * @param {() => Api.Run} [run] For the charts of one run, which span its life and have no forecast.
   */
  constructor(selector, signal, run) {
    this.#run = run;
    const ranges = Object.fromEntries(Object.keys(HORIZONS).map((range) => [range, range]));
    const [options, fallback] = run ? [{ run: "Whole run", "15m": "15m", "1h": "1h", "24h": "24h" }, "run"] : [ranges, DEFAULT_RANGE];
    this.#range = choice({ name: "range", label: "Time range", options, fallback }, () => this.#reload());
    const zoom = (/** @type {number} */ from, /** @type {number} */ to) => {
      const range = [Math.min(from, to - SHORTEST_ZOOM_MS), to].map((ms) => Math.round(ms / 1000)).join("-");
      saveSetting("range", range, { canGoBack: true });
      this.#reload();
    };
    addEventListener("rangechange", () => this.#reload(), { signal });
    this.#charts = { cpu: new Chart("cpu", signal, zoom), memory: new Chart("memory", signal, zoom) };
    const panels = Object.values(this.#charts).map((chart) => chart.panel);
    this.picker = h("div", "range", this.#zoomed, this.#range.element);
    this.element = h("div", "pair", panels.map((panel) => panel.element));
    this.#markZoom();
    this.#reloads = [
      poll(signal, { report: (error) => panels.forEach((panel) => panel.report(error)) }, (signal) => this.#loadHistory(selector, signal)),
      poll(signal, { report() {} }, (signal) => this.#loadForecasts(selector, signal)),
    ];
  }

  /** The range that was dragged out, in epoch seconds. */
  #zoom() {
    return /^(\d{1,11})-(\d{1,11})$/.exec(setting("range"))?.slice(1).map(Number);
  }

  #markZoom() {
    const zoom = this.#zoom();
    update(this.#zoomed, zoom?.map((seconds) => moment(seconds * 1000)).join(" to "));
    this.#range.mark(zoom && "");
  }

  #reload() {
    if (!this.#zoom()) this.#forecasts = {};
    this.#markZoom();
    this.#reloads.forEach((reload) => void reload());
  }

  #span() {
    const [zoom, run] = [this.#zoom(), this.#run?.()];
    // A zoom can reach into the forecast, or lie wholly within it.
    if (zoom) return { since: Math.min(zoom[0], Math.floor((Date.now() - SHORTEST_ZOOM_MS) / 1000)), until: zoom[1] * 1000 < Date.now() ? zoom[1] : undefined };
    if (this.#range.value() !== "run") return { since: this.#range.value() };
    const second = (/** @type {string} */ time) => Math.floor(Date.parse(time) / 1000);
    return { since: run?.started_at && second(run.started_at), until: run?.ended_at && second(run.ended_at) + 1 };
  }

  /** @param {Api.Selector} selector @param {AbortSignal} signal */
  async #loadHistory(selector, signal) {
    const span = this.#span();
    /** @type {Api.History} */
    const history = await call("history", { ...selector, ...span }, signal);
    this.#history = history;
    this.#draw();
    const { least, most } = HISTORY_EVERY_MS;
    return span.until ? most : Math.min(most, Math.max(least, history.step_seconds * 250));
  }

  /** @param {Api.Selector} selector @param {AbortSignal} signal */
  async #loadForecasts(selector, signal) {
    const aheadSeconds = (this.#zoom()?.[1] ?? NaN) - Date.now() / 1000;
    if (this.#run || aheadSeconds <= 0) return Infinity;
    const horizon_seconds = Object.values(HORIZONS).find((horizon) => horizon >= aheadSeconds) ?? HORIZONS[this.#range.value()];
    const lists = Object.fromEntries(Object.entries(selector).map(([field, id]) => [field, [id]]));
    for (const resource of RESOURCE_NAMES) {
      const request = { selector: lists, resource, horizon_seconds };
      this.#forecasts[resource] = await call("forecast", {}, signal, request).catch((error) => {
        if (signal.aborted || hasCode(error, "UNREACHABLE")) throw error;
        return `No forecast. ${explain(error)}`;
      });
      this.#draw();
    }
    return FORECAST_EVERY_MS;
  }

  #draw() {
    const history = this.#history;
    if (!history) return;
    for (const resource of RESOURCE_NAMES) {
      const [chart, forecast] = [this.#charts[resource], this.#forecasts[resource]];
      const [run, [from, to] = [0, Infinity]] = [this.#run?.(), this.#zoom()];
      const past = run ? withinLife(pastSteps(history, resource), run, resource) : pastSteps(history, resource);
      const ahead = typeof forecast === "object" ? stepsAhead(forecast, past.at(-1)?.to ?? 0) : [];
      chart.show([...past, ...ahead].filter((step) => step.to > from * 1000 && step.from < to * 1000));
      const shared = history.series[0]?.shared && "These are the figures of a container that other tasks share.";
      const step = this.#run && `Each point is the mean over ${duration(history.step_seconds)}.`;
      update(chart.note, [...history.warnings, step, shared, verdict(forecast, resource)].filter(Boolean).join(" "));
    }
  }
}

/** @param {Api.History} history @param {Api.Resource} resource @returns {Step[]} */
function pastSteps({ series, step_seconds }, resource) {
  const steps = (series[0]?.points ?? []).map((point) => {
    const from = Date.parse(point.time);
    return { from, to: from + step_seconds * 1000, ...point[resource], coverage: point.coverage };
  });
  // The newest steps are empty until the agents have reported them, which is no hole.
  const isPending = (/** @type {Step} */ step) => step.used === undefined && step.to > Date.now() - 3000;
  return steps.filter((step, index) => index === 0 || !isPending(step));
}

/**
 * History's means are over whole steps. This makes those at a run's edges means over its part of them.
 * @param {Step[]} steps @param {Api.Run} run @param {Api.Resource} resource @returns {Step[]}
 */
export function withinLife(steps, run, resource) {
  const [start, end] = [run.started_at ? Date.parse(run.started_at) : 0, run.ended_at ? Date.parse(run.ended_at) : Infinity];
  const own = resource === "cpu" ? run.allocated_cpus : run.allocated_memory_bytes;
  return steps.filter(({ from, to }) => to > start && from < end).map((step) => {
    if (step.from >= start && step.to <= end) return step;
    const [from, to] = [Math.max(step.from, start), Math.min(step.to, end)];
    // The allocation was thinned out over the same time as the use.
    const share = own && step.allocated ? Math.min(1, step.allocated / own) : (to - from) / (step.to - step.from);
    const used = step.used === undefined ? undefined : step.used / share;
    const ceiling = resource === "memory" ? (run.peak_rss_bytes ?? Infinity) : Infinity;
    return { ...step, from, to, peak: undefined, allocated: own, used: used && Math.min(used, ceiling) };
  });
}

/** @param {Api.Forecast} forecast @param {number} after @returns {Step[]} */
function stepsAhead({ points, step_seconds }, after) {
  return points
    .map((point) => ({ from: Math.max(after, Date.parse(point.time)), to: Date.parse(point.time) + step_seconds * 1000, forecast: point }))
    .filter((step) => step.to > after);
}

/** How far to trust a forecast. @param {Api.Forecast | string | undefined} forecast @param {Api.Resource} resource */
function verdict(forecast, resource) {
  if (typeof forecast !== "object") return forecast;
  if (!forecast.backtest) return forecast.note;
  const { mean_absolute_error, percent_within_band } = forecast.backtest;
  return `On past data the forecast was off by ${RESOURCES[resource].show(mean_absolute_error)} on average, and its band held ${percent(percent_within_band)}.`;
}
