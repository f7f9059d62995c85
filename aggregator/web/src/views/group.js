// A framework, an app or an agent.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { poll } from "../core/poll.js";
import { advicePanel } from "../parts/advice.js";
import { Heading, badge, empty } from "../parts/controls.js";
import { failuresPanel } from "../parts/failures.js";
import { findingsPanel } from "../parts/findings.js";
import { Gauges } from "../parts/gauges.js";
import { runTable } from "../parts/run-table.js";
import { Trends } from "../parts/trends.js";
import { usageTable } from "../parts/usage-table.js";

const EVERY_MS = 2000;
const FAILURES_IN_BRIEF = 3;

/** @param {Api.Selector} selector @param {AbortSignal} signal */
export function groupView(selector, signal) {
  const { framework, app, agent } = selector;
  const [trends, gauges] = [new Trends(selector, signal), new Gauges()];
  const heading = new Heading(trends.picker);
  /** @param {string} name The agent's or the framework's. */
  const showHeading = (name) => {
    if (app) heading.show(app, [["Cluster", {}], [name, { framework }]], badge("", "App"));
    else heading.show(name, [["Cluster", {}]], badge("", agent ? "Agent" : "Framework"));
  };
  showHeading("…");

  const lists = [usageTable("task", selector, signal), !app && !agent && usageTable("app", selector, signal)];
  const aside = agent ? findingsPanel(agent, signal) : advicePanel(selector, signal);
  const figures = h("div", "stack",
    gauges.element,
    failuresPanel({ selector, since: "24h", most: FAILURES_IN_BRIEF }, signal),
    trends.element,
    h("div", "columns", h("div", "stack", lists), h("div", "stack", aside)),
    runTable({ title: "Runs", selector }, signal));
  const unknown = h("div", { class: "panel", hidden: true },
    empty(`No such ${agent ? "agent" : app ? "app" : "framework"} is known. It may have passed retention, or your token may not see it.`));

  /** @type {string | undefined} */
  let name;
  poll(signal, gauges, async (signal) => {
    /** @type {Api.Usage} */
    const usage = await call("usage", { ...selector, group_by: agent ? "agent" : "framework" }, signal);
    name = usage.rows[0]?.name || name || (await pastName(selector, signal));
    const isKnown = Boolean(name) || usage.rows.length > 0 || (agent !== undefined && usage.coverage.agents_expected > 0);
    [figures.hidden, trends.picker.hidden, unknown.hidden] = [!isKnown, !isKnown, isKnown];
    showHeading(name || agent || framework || "");
    gauges.show(usage.total ?? {}, usage.coverage);
    return EVERY_MS;
  });
  return [heading.element, unknown, figures];
}

/** The name of an agent or framework that runs nothing now, if it has ever run anything. @param {Api.Selector} selector @param {AbortSignal} signal */
async function pastName(selector, signal) {
  /** @type {Api.Runs} */
  const { runs: [run] } = await call("runs", { ...selector, page_size: 1 }, signal);
  return run && (selector.agent ? run.hostname || run.agent_id : run.framework_name || run.framework_id);
}
