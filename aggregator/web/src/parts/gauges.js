// The headline figures: what is used, out of what, and how much of it is measured.

import { h } from "../core/dom.js";
import { RESOURCES, RESOURCE_NAMES, bytes, duration, number, percent } from "../core/format.js";
import { hasOldSamples } from "../core/freshness.js";
import { Panel, badge, bar } from "./controls.js";

/** @import { Child } from "../core/dom.js" */

export class Gauges {
  panels = { cpu: new Panel("CPU"), memory: new Panel("Memory"), coverage: new Panel("Coverage") };
  element = h("div", "gauges", Object.values(this.panels).map((panel) => panel.element));

  /** @param {Api.Resources} totals @param {Api.Coverage} coverage @param {Child} [remark] On the coverage. */
  show(totals, coverage, remark) {
    for (const name of RESOURCE_NAMES) this.panels[name].show(gauge(totals[name] ?? {}, RESOURCES[name].show));
    this.panels.coverage.show(coverageGauge(coverage), h("p", "key", remark));
  }

  /** @param {unknown} [error] */
  report(error) {
    Object.values(this.panels).forEach((panel) => panel.report(error));
  }
}

/** @param {Api.Amounts} amounts @param {(value?: number) => string} show */
function gauge(amounts, show) {
  const { used, allocated, capacity, limit, percent_of_allocated: share } = amounts;
  const words = used === undefined ? "not measured" : share === undefined ? "used" : `used, ${percent(share)} of allocated`;
  return [
    h("p", "figure", h("strong", {}, show(used)), h("span", {}, words)),
    bar(amounts, capacity),
    h("p", "key",
      h("span", "allocated", `${show(allocated)} allocated`),
      capacity !== undefined && h("span", "capacity", `${show(capacity)} capacity`),
      limit !== undefined && h("span", {}, `limit ${show(limit)}`)),
  ];
}

/** @param {Api.Coverage} coverage */
function coverageGauge(coverage) {
  const line = (/** @type {number} */ part, /** @type {number} */ all, /** @type {string} */ words) =>
    h("p", "covered",
      h("span", {}, h("strong", {}, `${number(part)} of ${number(all)}`), ` ${words}`),
      part < all ? badge("warning", `${number(all - part)} missing`) : all > 0 && badge("good", "All"));
  return [
    line(coverage.agents_reporting, coverage.agents_expected, "agents reporting"),
    coverage.agents_reporting + coverage.containers_running > 0 && line(coverage.containers_measured, coverage.containers_running - coverage.containers_starting, "containers measured"),
    hasOldSamples(coverage) && h("p", "covered", badge("warning", `Some figures are ${duration(coverage.oldest_sample_age_seconds)} old`)),
    coverage.outage !== undefined &&
      h("p", "covered", badge("warning", `${coverage.outage === "DATABASE_AWAY" ? "PostgreSQL" : "S3"} is out of reach`)),
  ];
}

/** Disk and GPUs, where the cluster has any. @param {Api.Resources} totals */
export function otherResources({ disk, gpus }) {
  return [
    disk?.capacity ? `${bytes(disk.allocated)} of ${bytes(disk.capacity)} disk allocated` : "",
    gpus?.capacity ? `${number(gpus.allocated)} of ${number(gpus.capacity)} GPUs allocated` : "",
  ];
}
