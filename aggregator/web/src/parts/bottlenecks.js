// Why a run is slow, or was.

import { call } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { cores, moment, percent } from "../core/format.js";
import { poll } from "../core/poll.js";
import { Panel, badge, link, withCode } from "./controls.js";

const EVERY_MS = 15_000;
/** @type {Record<string, string>} */
const KINDS = {
  BOTTLENECK_KIND_THROTTLED: "Throttled",
  BOTTLENECK_KIND_STARVED: "Starved of CPU",
  BOTTLENECK_KIND_SHORT_OF_MEMORY: "Short of memory",
  BOTTLENECK_KIND_WAITING_FOR_DISK: "Waiting for disk",
};

/** @param {string} run A container id. @param {AbortSignal} signal */
export function bottlenecksPanel(run, signal) {
  const panel = new Panel("What slowed it");
  panel.element.classList.add("bottlenecks");
  poll(signal, panel, async (signal) => {
    /** @type {Api.Bottlenecks} */
    const { bottlenecks, summary, missing, since, until } = await call("bottlenecks", { run }, signal);
    const isTooShort = !bottlenecks.length && Date.parse(until ?? "") - Date.parse(since ?? "") < 1000;
    if (isTooShort) {
      panel.show(h("p", "verdict", "It has run too briefly to tell."));
      return EVERY_MS;
    }
    update(panel.subtitle, since && until && `${moment(Date.parse(since))} to ${moment(Date.parse(until))}`);
    panel.show(
      bottlenecks.length ? h("ul", "items", bottlenecks.map(item)) : h("p", "verdict", summary),
      missing.length > 0 && h("p", "note", withCode(missing.join(" "))),
    );
    return EVERY_MS;
  });
  return panel.element;
}

/** @param {Api.Bottlenecks["bottlenecks"][number]} bottleneck */
function item({ kind, percent_of_time, summary, remedy, neighbours }) {
  return h("li", {},
    h("p", "about", badge("warning", KINDS[kind] ?? "Slow"), `${percent(percent_of_time)} of the time`),
    h("p", {}, summary),
    neighbours.length > 0 && h("p", "about", h("span", "muted", "Beside it ran"),
      neighbours.map((other) => link(`${other.name} (${cores(other.cores)})`, { run: other.container_id }))),
    h("p", "muted", withCode(remedy)));
}
