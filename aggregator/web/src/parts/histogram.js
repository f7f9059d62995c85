// Counts over time as bars, from the first of them until now.

import { h } from "../core/dom.js";
import { count, moment } from "../core/format.js";

const BARS = { fewest: 30, most: 60 };

/** @param {Map<number, number>} counts By the start of their step. @param {number} stepMs */
export function histogram(counts, stepMs) {
  const times = [...counts.keys()].sort((a, b) => a - b);
  const end = Math.max(Math.ceil(Date.now() / stepMs) * stepMs, (times.at(-1) ?? 0) + stepMs);
  const steps = Math.max(BARS.fewest, (end - (times[0] ?? end)) / stepMs + 1);
  const barMs = Math.ceil(steps / BARS.most) * stepMs;
  const bars = new Array(Math.ceil((steps * stepMs) / barMs)).fill(0);
  const start = end - bars.length * barMs;
  for (const [time, lines] of counts) bars[Math.floor((time - start) / barMs)] += lines;
  const [highest, at] = [Math.max(...bars), (/** @type {number} */ index) => moment(start + index * barMs, barMs < 60_000)];
  const peak = `at most ${count(highest, "line")}, at ${at(bars.indexOf(highest))}`;
  return h("div", { class: "histogram", role: "img", "aria-label": `Matching lines over time: ${peak}` },
    h("div", "bars", bars.map((lines, index) =>
      h("span", { title: `${at(index)}: ${count(lines, "line")}` }, lines > 0 && h("i", { style: `height: ${(100 * lines) / highest}%` })))),
    h("p", "key", h("span", {}, at(0)), h("span", {}, peak), h("span", {}, "now")));
}
