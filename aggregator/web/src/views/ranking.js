// All apps or all agents of the cluster, ranked by what they use or waste.

import { Heading } from "../parts/controls.js";
import { usageTable } from "../parts/usage-table.js";

const FIRST_ROWS = 50;

/** @param {"app" | "agent"} noun @param {AbortSignal} signal */
export function rankingView(noun, signal) {
  const heading = new Heading();
  heading.show(noun === "app" ? "Apps" : "Agents", [], noun === "app" ? "Choose a column to rank by it." : "These are the agents that run tasks. Choose a column to rank by it.");
  return [heading.element, usageTable(noun, {}, signal, FIRST_ROWS)];
}
