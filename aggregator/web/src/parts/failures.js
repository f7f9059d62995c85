// What has failed lately, by cause and by app.

import { call } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { LAST, count, moment, number } from "../core/format.js";
import { poll } from "../core/poll.js";
import { pageHref } from "../core/route.js";
import { Panel, badge, isBeingPicked, table } from "./controls.js";
import { causeName } from "./outcome.js";

const EVERY_MS = 5000;

/** @param {{ selector: Api.Selector, since: string, most: number }} failures @param {AbortSignal} signal */
export function failuresPanel({ selector, since, most }, signal) {
  const panel = new Panel("Recent failures");
  const address = (/** @type {Record<string, string>} */ narrowed) => pageHref("failures", { ...selector, since, ...narrowed });
  /** @type {Api.RunGroup[]} */
  let latest = [];
  panel.element.classList.add("failures");

  const row = (/** @type {Api.RunGroup} */ { key, cause, runs, last_ended_at, framework_name }) =>
    h("tr", {},
      h("th", { scope: "row" },
        h("a", { href: address({ framework: key.framework_id, app: key.app, cause }) }, key.app || "No known app"),
        h("span", "detail", framework_name || key.framework_id)),
      h("td", {}, badge("error", causeName(cause))),
      h("td", {}, count(runs, "run")),
      h("td", {}, last_ended_at && moment(Date.parse(last_ended_at))));

  poll(signal, panel, async (signal) => {
    /** @type {Api.Runs} */
    const { causes, groups, groups_left_out, totals } = await call("runs", { ...selector, since, failed: true, group_by: "framework,app,cause", page_size: 1 }, signal);
    const amount = `${totals.partial ? "at least " : ""}${number(totals.runs)}`;
    update(panel.subtitle, `${totals.runs ? amount : "None is known"} in ${LAST[since]}`);
    update(panel.tools, causes.map(({ cause, runs }) => h("a", { class: "badge error", href: address({ cause }) }, `${causeName(cause)}: ${number(runs)}`)));
    // Rows that are held keep their places, and still get their new figures.
    const id = (/** @type {Api.RunGroup} */ { key, cause }) => JSON.stringify([key, cause]);
    latest = isBeingPicked(panel.body)
      ? latest.flatMap((held) => groups.find((group) => id(group) === id(held)) ?? [])
      : groups.toSorted((a, b) => Date.parse(b.last_ended_at ?? "") - Date.parse(a.last_ended_at ?? "")).slice(0, most);
    const others = groups.length - latest.length + groups_left_out;
    panel.show(h("div", {},
      latest.length > 0 && table(["App", "Cause", "Failed", "Last failure"], latest.map(row), "groups"),
      others > 0 && h("p", "note", h("a", { href: address({}) }, `${number(others)} more by app and cause`))));
    return EVERY_MS;
  });
  return panel.element;
}
