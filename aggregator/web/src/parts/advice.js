// What to resize, and why.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, cores, count, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { Panel, badge, empty, link, withCode } from "./controls.js";

const EVERY_MS = 60_000;
/** A task that has only just started, or an agent that has only just come back, soon changes the answer. */
const WITHOUT_ADVICE_EVERY_MS = 10_000;
/** On the cluster's view, where the frameworks' own views have the rest. */
const APPS_IN_BRIEF = 5;

/** @param {Api.Selector} selector @param {AbortSignal} signal */
export function advicePanel(selector, signal) {
  const panel = new Panel("Advice");
  poll(signal, panel, async (signal) => {
    /** @type {Api.Advice} */
    const advice = await call("advice", selector, signal);
    const byGain = advice.sizes.toSorted((a, b) => Math.abs(b.cpu?.freed ?? 0) - Math.abs(a.cpu?.freed ?? 0));
    const sizes = selector.framework ? byGain : byGain.slice(0, APPS_IN_BRIEF);
    const isOpen = selector.app !== undefined;
    const declined = selector.framework ? advice.declined : advice.declined.slice(0, Math.max(1, APPS_IN_BRIEF - sizes.length));
    const left = byGain.length - sizes.length + advice.declined.length - declined.length;
    const items = [
      advice.agents && h("li", {}, h("p", "about", "The cluster"), change("Agents", advice.agents, number, false)),
      ...sizes.map((size) => appItem(size, advice, isOpen)),
      ...declined.map((about) => h("li", {},
        h("p", "about", !isOpen && about.app !== "" && appLink(about), badge("", "No advice")),
        h("p", "muted", withCode(about.reason)))),
    ].filter(Boolean);
    panel.show(
      items.length ? h("ul", "items advice", items) : empty("No app has been seen in the last week, so there is nothing to advise on."),
      left > 0 && h("p", "note", `The frameworks' pages cover ${count(left, "more app")}.`),
    );
    return sizes.length ? EVERY_MS : WITHOUT_ADVICE_EVERY_MS;
  });
  return panel.element;
}

/** @param {Api.OfApp} about */
function appLink({ framework_id, app }) {
  return link(app, { framework: framework_id, app });
}

/** @param {Api.Advice["sizes"][number]} size @param {Api.Advice} advice @param {boolean} isOpen */
function appItem(size, advice, isOpen) {
  const instances = advice.instances.find(({ framework_id, app }) => framework_id === size.framework_id && app === size.app);
  return h("li", { "data-key": `${size.framework_id} ${size.app}` },
    !isOpen && h("p", "about", appLink(size)),
    h("div", {},
      size.cpu && change("CPU each", size.cpu, cores, isOpen),
      size.memory && change("Memory each", size.memory, bytes, isOpen),
      instances && change("Or, instances", instances, number, isOpen)));
}

/** @param {string} label @param {Api.Change} change @param {(value?: number) => string} show @param {boolean} open */
function change(label, { current, recommended, freed, reason }, show, open) {
  const stays = current === recommended;
  return h("details", { class: "change", open },
    h("summary", {},
      h("span", "muted", label),
      h("span", {}, stays ? `Keep ${show(current)}` : [`${show(current).replace(/ cores?$/, "")} → `, h("strong", {}, show(recommended))]),
      freed ? (freed > 0 ? badge("good", `Frees ${show(freed)}`) : badge("warning", `Takes ${show(-freed)}`)) : ""),
    h("p", "muted", withCode(reason)));
}
