// Frameworks, apps, tasks or agents, ranked by what they use or waste now.

import { callPages, token } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { RESOURCES, RESOURCE_NAMES, bytes, count, number, percent } from "../core/format.js";
import { noteCoverage } from "../core/freshness.js";
import { poll } from "../core/poll.js";
import { saveSetting, setting } from "../core/route.js";
import { Panel, badge, bar, button, empty, isBeingPicked, link, searchField, table } from "./controls.js";

const EVERY_MS = 2000;
const FIRST_ROWS = 15;
const MORE_ROWS = 100;
/** A search, or an order that the aggregator does not offer, goes through at most this many rows. */
const MAX_ROWS = 50_000;
const NOTABLE_THROTTLING_PERCENT = 5;

/** By the aggregator's names for them. @type {Record<string, { title: string, of: (row: Api.UsageRow) => number | undefined }>} */
const RANKINGS = {
  cpu: { title: "CPU used", of: (row) => row.cpu?.used },
  cpu_waste: { title: "CPU waste", of: (row) => row.cpu?.waste },
  memory: { title: "Memory used", of: (row) => row.memory?.used },
  memory_waste: { title: "Memory waste", of: (row) => row.memory?.waste },
};

/** @typedef {{ title: string, groupBy: string, name: (row: Api.UsageRow) => string, target: (row: Api.UsageRow) => Api.Selector | false }} Kind */
/** @type {Record<"framework" | "app" | "task" | "agent", Kind>} */
const KINDS = {
  framework: {
    title: "Frameworks",
    groupBy: "framework",
    name: (row) => row.name || row.key.framework_id,
    target: ({ key }) => ({ framework: key.framework_id }),
  },
  app: {
    title: "Apps",
    groupBy: "framework,app",
    name: ({ key }) => key.app || "Executors with no known app",
    target: ({ key }) => key.app !== "" && { framework: key.framework_id, app: key.app },
  },
  task: {
    title: "Tasks",
    groupBy: "task",
    name: ({ key }) => key.task_id || `Executor ${key.executor_id}`,
    target: ({ key }) => key.task_id !== "" && { framework: key.framework_id, task: key.task_id },
  },
  agent: {
    title: "Agents",
    groupBy: "agent",
    name: (row) => row.name || row.key.agent_id,
    target: ({ key }) => ({ agent: key.agent_id }),
  },
};

/** @param {keyof typeof KINDS} noun @param {Api.Selector} selector @param {AbortSignal} signal */
export function usageTable(noun, selector, signal, firstRows = FIRST_ROWS) {
  const kind = KINDS[noun];
  const [sortName, findName] = [`${noun}-sort`, `${noun}-find`];
  let shown = firstRows;
  /** The place of each row as it was last drawn. @type {Map<string, number>} */
  let places = new Map();
  const reload = () => {
    places.clear();
    void refresh();
  };
  const showMore = () => {
    shown += MORE_ROWS;
    reload();
  };
  const panel = new Panel(kind.title, searchField(findName, `Find ${noun}s`, reload));

  /** A column's name, after a minus sign for the reverse of its natural order. */
  const order = () => {
    const column = setting(sortName).replace(/^-/, "");
    const isKnown = column === "name" || Object.hasOwn(RANKINGS, column);
    return { column: isKnown ? column : "cpu", isReversed: setting(sortName).startsWith("-") };
  };

  /** @param {string} column @param {string} title */
  const heading = (column, title) => {
    const direction = order().isReversed === (column === "name") ? "descending" : "ascending";
    const sort = () => {
      saveSetting(sortName, order().column === column && !order().isReversed ? `-${column}` : column);
      reload();
    };
    const hint = column.endsWith("waste") && "Allocated and not used, of what is measured";
    return h("th", { scope: "col", title: hint, "aria-sort": order().column === column && direction }, button(title, sort));
  };

  /** @param {Api.UsageRow[]} rows */
  const arrange = (rows) => {
    const { column, isReversed } = order();
    const [size, names] = [RANKINGS[column]?.of, new Intl.Collator("en", { numeric: true })];
    const sorted = rows.toSorted((a, b) => (size ? (size(b) ?? -Number.MAX_VALUE) - (size(a) ?? -Number.MAX_VALUE) : names.compare(kind.name(a), kind.name(b))));
    const top = (isReversed ? sorted.reverse() : sorted).slice(0, shown);
    const place = (/** @type {Api.UsageRow} */ row) => places.get(JSON.stringify(row.key)) ?? shown;
    if (isBeingPicked(panel.body)) top.sort((a, b) => place(a) - place(b));
    places = new Map(top.map((row, index) => [JSON.stringify(row.key), index]));
    return top;
  };

  const refresh = poll(signal, panel, async (signal) => {
    const [{ column, isReversed }, words] = [order(), setting(findName).trim().toLowerCase()];
    const needsAll = Boolean(words) || isReversed || column === "name";
    const query = { ...selector, group_by: kind.groupBy, order_by: needsAll ? "key" : column };
    /** @type {Api.Usage} */
    const usage = await callPages("usage", query, signal, { list: "rows", most: needsAll ? MAX_ROWS : shown, pageSize: 5000 });
    const matches = usage.rows.filter((row) => `${kind.name(row)}\n${row.name}`.toLowerCase().includes(words));
    const [rows, total] = [arrange(matches), words ? matches.length : usage.row_count];
    const headings = [heading("name", "Name"), ...Object.entries(RANKINGS).map(([column, { title }]) => heading(column, title))];
    const nothing = words ? `No ${noun} matches “${setting(findName)}”.` : whyNone(noun, usage.coverage, selector);
    noteCoverage(usage.coverage);
    update(panel.subtitle, total > rows.length ? `${number(rows.length)} of ${number(total)}` : total > 0 && number(total));
    panel.show(
      rows.length ? table(headings, tableRows(rows, kind, !selector.framework), "usage") : empty(nothing),
      total > rows.length && button("Show more", showMore, "more"),
      needsAll && usage.next_page_token !== "" && h("p", "note", `Only ${count(usage.rows.length, noun)} were looked at.`),
    );
    return EVERY_MS;
  });
  return panel.element;
}

/** An empty list means that nothing runs only if every agent has said so. @param {string} noun @param {Api.Coverage} coverage @param {Api.Selector} selector */
function whyNone(noun, { agents_expected, agents_reporting }, { agent }) {
  if (agents_reporting > 0 && agents_reporting >= agents_expected) return `No ${noun} is running${token.get() ? " that this token may see" : ""}.`;
  if (agent) return "No sidecar reports for this agent, so what runs on it is not known.";
  if (agents_reporting === 0) return "No sidecar is reporting, so what runs is not known.";
  return `No ${noun} is running on the ${count(agents_reporting, "agent")} of ${number(agents_expected)} that report.`;
}

/** @param {Api.UsageRow[]} rows @param {Kind} kind @param {boolean} spansFrameworks */
function tableRows(rows, kind, spansFrameworks) {
  /** @param {Api.Amounts} amounts @param {Api.Resource} name */
  const cells = (amounts, name) => {
    const [{ show }, unmeasured] = [RESOURCES[name], amounts.unmeasured_allocated ?? 0];
    const allocated = name === "cpu" ? number(amounts.allocated) : bytes(amounts.allocated);
    return [
      h("td", {}, show(amounts.used), amounts.allocated ? [h("span", "of", ` of ${allocated}`), bar(amounts)] : []),
      h("td", {}, show(amounts.waste && Math.max(0, amounts.waste)), unmeasured > 0 && h("span", "detail", `${show(unmeasured)} unmeasured`)),
    ];
  };
  return rows.map((row) =>
    h("tr", {}, nameCell(row, kind, spansFrameworks), RESOURCE_NAMES.flatMap((name) => cells(row[name] ?? {}, name))));
}

/** @param {Api.UsageRow} row @param {Kind} kind @param {boolean} spansFrameworks */
function nameCell(row, kind, spansFrameworks) {
  const [name, target, throttled] = [kind.name(row), kind.target(row), row.cpu_throttled_percent ?? 0];
  const isTask = kind === KINDS.task;
  const isUnreported = row.containers === 0 && Boolean(row.cpu?.unmeasured_allocated);
  return h("th", { scope: "row" },
    target ? link(name, target) : h("span", "name", name),
    h("span", "detail",
      kind === KINDS.app && spansFrameworks && `${row.framework_name} · `,
      isUnreported && badge("warning", "Not measured"),
      isTask ? row.name !== name && row.name : !isUnreported && count(row.containers, "container"),
      isTask && row.containers === 0 && badge("", "Ended"),
      row.shared && badge("", "Shared", "The figures are those of a container that serves other tasks too"),
      throttled >= NOTABLE_THROTTLING_PERCENT && badge("warning", `Throttled ${percent(throttled)}`)));
}
