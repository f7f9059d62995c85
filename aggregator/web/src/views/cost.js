// What each team, framework, role or app cost over a period.

import { callPages } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { UNKNOWN, clock, day, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { setting } from "../core/route.js";
import { Heading, Panel, bar, choice, empty, link, searchField, table, warnings } from "../parts/controls.js";
import { watchCoverage } from "../parts/status.js";

const EVERY_MS = 60_000;
const MAX_ROWS = 50_000;
const SHOWN_ROWS = 500;
const DEFAULT_LABEL = "team";
/** @type {Record<string, { title: string, groupBy: string }>} */
const GROUPINGS = {
  label: { title: "Team", groupBy: "label" },
  framework: { title: "Framework", groupBy: "framework_name" },
  role: { title: "Role", groupBy: "role" },
  app: { title: "App", groupBy: "framework,app" },
};
/** @type {Record<string, { title: string, field: keyof Api.Charge }>} */
const UNITS = {
  money: { title: "Money", field: "money" },
  cpu: { title: "Core-hours", field: "core_hours" },
  memory: { title: "GiB-hours", field: "memory_gib_hours" },
};
const PERIODS = { "24h": "24h", "7d": "7d", "30d": "30d", month: "This month", last: "Last month" };

const money = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const titles = (/** @type {Record<string, { title: string }>} */ all) => Object.fromEntries(Object.entries(all).map(([key, { title }]) => [key, title]));

/** @param {AbortSignal} signal */
export function costView(signal) {
  const period = choice({ name: "period", label: "Period", options: PERIODS, fallback: "30d" }, () => refresh());
  const grouping = choice({ name: "by", label: "Group by", options: titles(GROUPINGS) }, () => refresh());
  const unit = choice({ name: "unit", label: "Unit", options: titles(UNITS) }, () => refresh());
  const labelField = searchField("label", `Label: ${DEFAULT_LABEL}`, () => refresh());
  const [heading, panel] = [new Heading(h("div", "range", period.element)), new Panel("Costs", labelField, grouping.element, unit.element)];
  heading.show("Cost", []);
  watchCoverage({}, signal);

  const refresh = poll(signal, panel, async (signal) => {
    const label = grouping.value() === "label" ? setting("label").trim() || DEFAULT_LABEL : "";
    labelField.hidden = !label;
    const query = { ...span(period.value()), group_by: label ? `label:${label}` : GROUPINGS[grouping.value()].groupBy };
    /** @type {Api.Costs} */
    const costs = await callPages("costs", query, signal, { list: "rows", most: MAX_ROWS, pageSize: 5000 });
    const lacksPrices = unit.value() === "money" && costs.total?.allocated !== undefined && costs.total.allocated.money === undefined;
    const { title, field } = UNITS[lacksPrices ? "cpu" : unit.value()];
    const ends = [costs.since, costs.until].map((time) => `${day(Date.parse(time))}, ${clock(Date.parse(time), false)}`);
    update(panel.subtitle, `${field === "money" ? costs.currency || title : title}, from ${ends.join(" to ")}`);
    panel.show(
      warnings([...(lacksPrices ? ["These are hours, because the aggregator has no --prices file"] : []), ...costs.warnings]),
      costs.rows.length ? costTable(costs, field, label) : empty("No usage is known for this period."),
      costs.row_count > SHOWN_ROWS && h("p", "note", `These are ${SHOWN_ROWS} of ${number(costs.row_count)} rows. The command sidelight cost --csv gives all.`),
      costs.rows.length > 0 && h("p", "note explained", "What was allocated is used, idle or unmeasured. Unallocated is the row's share of the capacity that nobody held."),
    );
    return EVERY_MS;
  });
  return [heading.element, panel.element];
}

/** Months are those of the reader's time zone. @param {string} period */
function span(period) {
  const month = (/** @type {number} */ back) => new Date(new Date().getFullYear(), new Date().getMonth() - back).toISOString();
  return period === "month" ? { since: month(0) } : period === "last" ? { since: month(1), until: month(0) } : { since: period };
}

/** @param {Api.Costs} costs @param {keyof Api.Charge} field @param {string} label */
function costTable({ rows, total }, field, label) {
  const held = (/** @type {Api.CostRow} */ row) => row.allocated?.[field] ?? 0;
  const largest = rows.toSorted((a, b) => held(b) - held(a)).slice(0, SHOWN_ROWS);
  const show = (/** @type {number | undefined} */ value) => (field !== "money" ? number(value) : value === undefined ? UNKNOWN : money.format(value));
  /** @param {Api.CostRow} row */
  const name = ({ key, name, framework_name }) =>
    label ? h("span", "name", key.labels[label] || `No ${label} label`)
    : key.app ? [link(key.app, { framework: key.framework_id, app: key.app }), h("span", "detail", framework_name)]
    : h("span", "name", name || "Not known");
  /** @param {Api.CostRow} row */
  const line = (row) => {
    const cell = (/** @type {string} */ title, /** @type {Api.Charge | undefined} */ charge) => h("td", { "data-label": title }, show(charge?.[field]));
    const allocated = cell("Allocated", row.allocated);
    if (row !== total) allocated.append(bar({ used: row.used?.[field], allocated: held(row) }, held(largest[0])));
    return h("tr", row === total ? "total" : {},
      h("th", { scope: "row" }, row === total ? "Total" : name(row)),
      allocated, cell("Used", row.used), cell("Idle", row.idle), cell("Unmeasured", row.unmeasured), cell("Unallocated", row.unallocated));
  };
  return table(["Name", "Allocated", "Used", "Idle", "Unmeasured", "Unallocated"], [...largest, ...(total ? [total] : [])].map(line), "costs");
}
