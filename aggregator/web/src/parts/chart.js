// A plot that can be read by pointer or keyboard, and zoomed by dragging.

import { madeUp } from "../core/demo.js";
import { h, onResize, update } from "../core/dom.js";
import { RESOURCES, moment, number } from "../core/format.js";
import { Panel, empty } from "./controls.js";
import { isHole, isPartial, plot } from "./plot.js";

/** @import { Step } from "./plot.js" */

/** A shorter drag is a click. */
const DRAG_PIXELS = 8;

export class Chart {
  /** @type {Step[]} */
  #steps = [];
  /** @type {ReturnType<typeof plot> | undefined} */
  #plot;
  /** The time that is being read. @type {number | undefined} */
  #time;
  /** Where a drag began. @type {number | undefined} */
  #anchor;
  #withAllocated = true;
  #resource;
  #zoom;

  #picture = h("div");
  #rule = h("div", { class: "rule", hidden: true }, h("i"));
  #selection = h("div", { class: "selection", hidden: true });
  #tip = h("div", { class: "tip", role: "status" });
  #key = h("p", "key");
  note = h("p", "note");

  /** @param {Api.Resource} resource @param {AbortSignal} signal @param {(from: number, to: number) => void} zoom */
  constructor(resource, signal, zoom) {
    this.#resource = resource;
    this.#zoom = zoom;
    const { title } = RESOURCES[resource];
    this.panel = new Panel(`${title} over time`, this.#key);
    this.frame = h("div", {
      class: "chart",
      tabindex: 0,
      role: "application",
      "aria-label": `Chart of ${title}. Arrow keys read its values, and Enter zooms in.`,
      pointermove: (event) => this.#point(event),
      pointerdown: (event) => {
        if (event.pointerType === "mouse" && event.button === 0) this.#anchor = this.#pixel(event);
        this.frame.setPointerCapture(event.pointerId);
        this.#point(event);
      },
      pointerup: (event) => {
        const [start, end] = [this.#anchor ?? this.#pixel(event), this.#pixel(event)].sort((a, b) => a - b);
        [this.#anchor, this.#selection.hidden] = [undefined, true];
        if (this.#plot && end - start >= DRAG_PIXELS) zoom(this.#plot.timeAt(start), this.#plot.timeAt(end));
      },
      pointerleave: (event) => event.pointerType === "mouse" && this.#read(undefined),
      blur: () => this.#read(undefined),
      keydown: (event) => this.#press(event),
    }, this.#picture, this.#selection, this.#rule, this.#tip);
    this.panel.element.classList.add("charted");
    onResize(this.frame, signal, () => this.#draw());
  }

  /** @param {Step[]} steps */
  show(steps) {
    if (!this.frame.isConnected) this.panel.body.append(this.frame, this.note);
    this.#steps = steps;
    this.#draw();
  }

  #draw() {
    const [steps, width] = [this.#steps, this.frame.clientWidth];
    this.#plot = steps.length && width ? plot(steps, this.#resource, width, this.#withAllocated) : undefined;
    update(this.#picture, steps.length ? this.#plot?.picture : empty("There is no history in this range."));
    const toggle = () => {
      this.#withAllocated = !this.#withAllocated;
      this.#draw();
    };
    update(this.#key,
      h("span", "used", "Used"),
      h("button", { type: "button", class: "allocated", "aria-pressed": String(this.#withAllocated), title: "Show or hide", click: toggle }, "Allocated"),
      steps.some((step) => step.forecast?.upper !== undefined) && h("span", "band", "80% band"),
      steps.some(isHole) && h("span", "hole", "No data"),
      steps.some(isPartial) && h("span", "partial", "Partly measured"));
    this.#read(this.#time);
  }

  /** @param {PointerEvent} event */
  #pixel(event) {
    return event.clientX - this.frame.getBoundingClientRect().left;
  }

  /** @param {PointerEvent} event */
  #point(event) {
    const [pixel, anchor] = [this.#pixel(event), this.#anchor];
    this.#read(this.#plot?.timeAt(pixel));
    this.#selection.hidden = anchor === undefined;
    if (anchor !== undefined) this.#selection.style.cssText = `left: ${Math.min(anchor, pixel)}px; width: ${Math.abs(pixel - anchor)}px`;
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const [steps, stride] = [this.#steps, event.shiftKey ? 10 : 1];
    /** @type {Record<string, number>} */
    const moves = { ArrowLeft: -stride, ArrowRight: stride, Home: -steps.length, End: steps.length };
    if (event.key === "Escape") this.#read(undefined);
    if (event.key === "Enter" && this.#time !== undefined && steps.length) {
      const [first, last] = [steps[0].from, steps[steps.length - 1].to];
      this.#zoom(Math.max(first, this.#time - (last - first) / 8), Math.min(last, this.#time + (last - first) / 8));
    }
    if (!(event.key in moves) || event.altKey) return;
    event.preventDefault();
    const time = this.#time;
    const index = steps.findLastIndex((step) => (time === undefined ? !step.forecast : step.from <= time));
    this.#read(steps[Math.max(0, Math.min(steps.length - 1, index + moves[event.key]))]?.from);
  }

  /** @param {number | undefined} time */
  #read(time) {
    this.#time = time;
    const step = time === undefined ? undefined : this.#steps.findLast((step) => step.from <= time);
    this.#rule.hidden = !step;
    update(this.#tip, step ? describe(step, RESOURCES[this.#resource].show) : []);
    if (!step || !this.#plot) return;
    const [x, value] = [this.#plot.x((step.from + step.to) / 2), step.used ?? step.forecast?.value];
    this.#rule.style.cssText = `left: ${x}px; --dot: ${value === undefined ? -1000 : this.#plot.y(value)}px`;
    const room = this.frame.clientWidth - this.#tip.offsetWidth;
    this.#tip.style.left = `${Math.max(0, x + 12 <= room ? x + 12 : x - 12 - this.#tip.offsetWidth)}px`;
  }
}

/** @param {Step} step @param {(value?: number) => string} show */
function describe(step, show) {
  const { from, to, used, peak, allocated, forecast, coverage } = step;
  const row = (/** @type {string} */ label, /** @type {string} */ value) => h("p", {}, h("span", {}, `${label} `), h("strong", {}, value));
  return [
    h("p", {}, moment(from, to - from < 60_000) + (from < madeUp.untilMs && !forecast ? " · made up" : "")),
    forecast ? row("Forecast", show(forecast.value)) : row("Used", used === undefined ? "no data" : show(used)),
    forecast?.upper !== undefined && row("80% band", `${show(forecast.lower)} to ${show(forecast.upper)}`),
    peak !== undefined && row("Peak", show(peak)),
    allocated !== undefined && row("Allocated", show(allocated)),
    ...(coverage && isPartial(step) ? [
      row("Agents reporting", `${number(coverage.agents_reporting)} of ${number(coverage.agents_expected)}`),
      row("Containers measured", `${number(coverage.containers_measured)} of ${number(coverage.containers_running)}`),
    ] : []),
  ];
}
