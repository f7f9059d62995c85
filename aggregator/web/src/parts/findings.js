// What `sidelight doctor` finds.

import { call } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { count, number, sentence } from "../core/format.js";
import { poll } from "../core/poll.js";
import { Panel, badge, empty, link, withCode } from "./controls.js";

const EVERY_MS = 10_000;
/** Of the agents that share a finding. */
const AGENTS_NAMED = 5;
/** @type {Record<string, [tone: string, label: string]>} */
const SEVERITIES = { ERROR: ["error", "Error"], WARNING: ["warning", "Warning"], INFO: ["", "Note"] };

/** @param {string | undefined} agent @param {AbortSignal} signal @param {(tally: HTMLElement[]) => void} [onTally] */
export function findingsPanel(agent, signal, onTally) {
  const panel = new Panel("Findings");
  poll(signal, panel, async (signal) => {
    /** @type {Api.Diagnosis} */
    const { findings, findings_left_out } = await call("diagnosis", { agent }, signal);
    const kinds = [...Map.groupBy(findings, (finding) => `${finding.severity} ${finding.code}`).values()];
    update(panel.subtitle, "from sidelight doctor");
    panel.show(
      kinds.length ? h("ul", "items", kinds.map(item)) : empty("Nothing is wrong."),
      findings_left_out > 0 && h("p", "note", `${count(findings_left_out, "more finding")} did not fit.`),
    );
    onTally?.(tally(kinds.map(([first]) => first.severity)));
    return EVERY_MS;
  });
  return panel.element;
}

/** @param {string[]} severities */
function tally(severities) {
  return Object.entries(SEVERITIES).flatMap(([severity, [tone, label]]) => {
    const found = severities.filter((other) => other === severity).length;
    return found ? badge(tone, count(found, label.toLowerCase())) : [];
  });
}

/** Findings of one kind. Agents are listed together only where their problem reads the same. @param {Api.Finding[]} alike */
function item(alike) {
  const problems = [...Map.groupBy(alike, (finding) => finding.problem).values()];
  const listed = problems.slice(0, AGENTS_NAMED);
  const others = alike.length - listed.flat().length;
  return h("li", {},
    listed.flatMap((same, index) => [
      h("p", "about", index === 0 && badge(...(SEVERITIES[same[0].severity] ?? SEVERITIES.INFO)), agentsOf(same)),
      h("p", {}, withCode(sentence(same[0].problem))),
    ]),
    others > 0 && h("p", "muted", `There ${others === 1 ? "is" : "are"} ${number(others)} more of this kind.`),
    [...new Set(listed.map(([{ remedy }]) => remedy))].map((remedy) => h("p", "muted", withCode(sentence(remedy)))));
}

/** @param {Api.Finding[]} findings */
function agentsOf(findings) {
  const agents = findings.filter((finding) => finding.agent_id || finding.hostname);
  return [
    ...agents.slice(0, AGENTS_NAMED).map(({ agent_id, hostname }) => (agent_id ? link(hostname || agent_id, { agent: agent_id }) : h("span", {}, hostname))),
    agents.length > AGENTS_NAMED && h("span", "muted", `and ${number(agents.length - AGENTS_NAMED)} more`),
  ];
}
