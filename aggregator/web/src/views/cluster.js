// The whole cluster, or as much of it as the token may see.

import { call, hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { moment } from "../core/format.js";
import { poll } from "../core/poll.js";
import { advicePanel } from "../parts/advice.js";
import { Heading, badge } from "../parts/controls.js";
import { failuresPanel } from "../parts/failures.js";
import { findingsPanel } from "../parts/findings.js";
import { Gauges, otherResources } from "../parts/gauges.js";
import { HeatMap } from "../parts/heat-map.js";
import { Trends } from "../parts/trends.js";
import { usageTable } from "../parts/usage-table.js";

const EVERY_MS = 2000;
const FAILURES_IN_BRIEF = 3;

/** @param {AbortSignal} signal */
export function clusterView(signal) {
  const [trends, gauges] = [new Trends({}, signal), new Gauges()];
  const heading = new Heading(trends.picker);
  const [wide, narrow] = [h("div", "stack", usageTable("framework", {}, signal)), h("div", "stack")];
  const advice = advicePanel({}, signal);
  let isLimited = false;
  heading.show("Cluster", []);

  const showAgents = () => {
    const click = () => findings.scrollIntoView({ block: "center" });
    const findings = findingsPanel(undefined, signal, (tally) => {
      update(gauges.panels.coverage.tools, tally.length > 0 && h("button", { type: "button", class: "tally", title: "Go to the findings", click }, tally));
    });
    narrow.append(new HeatMap(signal).element, findings);
    wide.append(advice);
  };

  poll(signal, gauges, async (signal) => {
    /** @type {Api.Cluster | undefined} */
    const cluster = isLimited ? undefined : await call("cluster", { page_size: 1 }, signal).catch((error) => {
      if (!hasCode(error, "PERMISSION_DENIED")) throw error;
    });
    isLimited = !cluster;
    if (!narrow.hasChildNodes()) {
      if (cluster) showAgents();
      else narrow.append(advice);
    }
    if (cluster) {
      const name = cluster.master?.cluster_name;
      heading.show(name || "Cluster", [], name && badge("", "Cluster"), otherResources(cluster).filter(Boolean).join(" · "));
      gauges.show(cluster, cluster.coverage, masterState(cluster.master));
    } else {
      /** @type {Api.Usage} */
      const usage = await call("usage", {}, signal);
      heading.show("Your frameworks", [], "This token does not see capacity, agents or findings.");
      gauges.show(usage.total ?? {}, usage.coverage);
    }
    return EVERY_MS;
  });
  const failures = failuresPanel({ selector: {}, since: "24h", most: FAILURES_IN_BRIEF }, signal);
  return [heading.element, gauges.element, failures, trends.element, h("div", "columns", wide, narrow)];
}

/** @param {Api.Cluster["master"]} master */
function masterState(master) {
  if (!master) return "No master is followed, so only agents that report are known.";
  if (master.connected) return `Following the master at ${master.leader.replace(/^https?:\/\//, "")}`;
  return badge("error", master.last_heard_at ? `Master away since ${moment(Date.parse(master.last_heard_at))}` : "No master has answered");
}
