// Every agent as one cell. It is a canvas, as ten thousand elements would make the whole page slow.

import { callPages } from "../core/api.js";
import { h, onResize, update } from "../core/dom.js";
import { RESOURCES, RESOURCE_NAMES, count, number, percent, percentOf, shortHostnames } from "../core/format.js";
import { poll } from "../core/poll.js";
import { href, setting } from "../core/route.js";
import { Panel, bar, choice, empty, link, searchField } from "./controls.js";

const EVERY_MS = 3000;
/** The list is large, so it is asked for less often the longer it is: every 30 s for 10,000 agents. */
const MS_PER_AGENT = 3;
const MAX_AGENTS = 100_000;
/** Up to this many agents get tiles with their names on. */
const MAX_TILES = 24;
const TILE = { width: 100, height: 58 };
const CELL = { smallest: 4, largest: 32 };
const PREFERRED_HEIGHT = 320;
/** Each shade is a fifth of capacity. */
const SHADES = 5;
/** Cells have no names, so the busiest are listed below them. */
const BUSIEST = 5;

export class HeatMap {
  /** @type {Api.Agent[]} */
  #all = [];
  /** Those that match the search. @type {Api.Agent[]} */
  #agents = [];
  /** The ids of the busiest, as they were last listed. @type {string[]} */
  #ranked = [];
  #picked = -1;
  #grid = { columns: 1, width: 1, height: 1 };

  #resource = choice({ name: "heat", label: "Colour by", options: { cpu: "CPU", memory: "Memory" } }, () => this.#draw());
  #search = searchField("agent-find", "Find agents", () => this.#draw());
  #panel = new Panel("Agents", this.#search, this.#resource.element);
  #canvas = h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": "Heat map of agents. Arrow keys move, and Enter opens an agent.",
    pointermove: (event) => this.#pick(this.#indexAt(event)),
    pointerleave: () => this.#pick(-1),
    click: (event) => this.#open(this.#indexAt(event)),
    keydown: (event) => this.#press(event),
    focus: () => this.#pick(Math.max(this.#picked, 0)),
    blur: () => this.#pick(-1),
  });
  #ring = h("div", { class: "ring", hidden: true });
  #map = h("div", "map", this.#canvas, this.#ring);
  #nothing = empty();
  #readout = h("p", { class: "readout", "aria-live": "polite" });
  #busiest = h("ol", { class: "ranked", "aria-label": "Busiest agents" });
  #swatches = Array.from({ length: SHADES }, (_, shade) => h("i", `shade-${shade}`));
  #unknown = h("i", "unknown");
  element = this.#panel.element;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const scale = h("p", "scale", "0", h("span", {}, this.#swatches), "100% of capacity used", this.#unknown, "No figures");
    this.#search.hidden = true;
    onResize(this.#map, signal, () => this.#draw());
    addEventListener("themechange", () => this.#draw(), { signal });
    poll(signal, this.#panel, async (signal) => {
      /** @type {Api.Cluster} */
      const cluster = await callPages("cluster", {}, signal, { list: "agents", most: MAX_AGENTS, pageSize: 2500 });
      this.#all = cluster.agents;
      if (!this.#map.isConnected) this.#panel.body.append(h("div", "heat", this.#nothing, this.#map, scale, this.#readout, this.#busiest));
      this.#draw();
      return Math.max(EVERY_MS, MS_PER_AGENT * this.#all.length);
    });
  }

  #draw() {
    const words = setting("agent-find").trim().toLowerCase();
    const matches = (/** @type {Api.Agent} */ agent) => `${agent.hostname} ${attributes(agent)}`.toLowerCase().includes(words);
    this.#agents = words ? this.#all.filter(matches) : this.#all;
    const total = this.#agents.length;
    this.#search.hidden = this.#all.length <= MAX_TILES && !words;
    this.#nothing.hidden = total > 0;
    update(this.#nothing, words ? "No host name or attribute matches." : "No agent is known yet. Start a sidecar on one, or give the aggregator --master.");
    update(this.#panel.subtitle, total > 0 && number(total));
    this.#rank();

    const room = this.#map.clientWidth;
    const context = this.#canvas.getContext("2d");
    if (!room || !context) return;
    const { columns, width, height } = (this.#grid = layOut(total, room));
    const fullHeight = Math.ceil(total / columns) * height;
    Object.assign(this.#canvas, { width: room * devicePixelRatio, height: fullHeight * devicePixelRatio, hidden: !total });
    this.#canvas.style.height = `${fullHeight}px`;
    context.scale(devicePixelRatio, devicePixelRatio);
    this.#paint(context, total <= MAX_TILES ? 6 : width > 12 ? 2 : 1);
    this.#pick(Math.min(this.#picked, total - 1));
  }

  /** Of its capacity. @param {Api.Agent} agent */
  #share(agent) {
    const amounts = agent[/** @type {Api.Resource} */ (this.#resource.value())];
    return agent.reporting ? percentOf(amounts?.used, amounts?.capacity) : undefined;
  }

  #rank() {
    const isHeld = this.#busiest.matches(":hover") || this.#busiest.querySelector(":focus-visible");
    const shares = this.#agents.length > MAX_TILES ? this.#agents.map((agent) => ({ agent, share: this.#share(agent) })) : [];
    const busiest = isHeld
      ? this.#ranked.flatMap((id) => shares.find(({ agent }) => agent.agent_id === id) ?? [])
      : shares.filter(({ share }) => share !== undefined).sort((a, b) => (b.share ?? 0) - (a.share ?? 0)).slice(0, BUSIEST);
    this.#ranked = busiest.map(({ agent }) => agent.agent_id);
    update(this.#busiest, busiest.map(({ agent, share }) =>
      h("li", {}, link(agent.hostname, { agent: agent.agent_id }), h("span", {}, percent(share)), bar({ used: share }, 100))));
  }

  /** @param {CanvasRenderingContext2D} context @param {number} gap */
  #paint(context, gap) {
    const { columns, width, height } = this.#grid;
    const names = this.#agents.length > MAX_TILES ? [] : shortHostnames(this.#agents.map((agent) => agent.hostname));
    const [unknown, ...shades] = [this.#unknown, ...this.#swatches].map((swatch) => {
      const { backgroundColor, color, fontFamily } = getComputedStyle(swatch);
      return { backgroundColor, color, fontFamily };
    });
    this.#agents.forEach((agent, index) => {
      const share = this.#share(agent);
      const shade = share === undefined ? unknown : shades[Math.min(SHADES - 1, Math.floor((share / 100) * SHADES))];
      const [x, y] = [(index % columns) * width, Math.floor(index / columns) * height];
      context.fillStyle = shade.backgroundColor;
      if (this.#agents.length > MAX_TILES) return context.fillRect(x, y, width - gap, height - gap);
      context.save();
      context.beginPath();
      context.roundRect(x, y, width - gap, height - gap, 6);
      context.fill();
      context.clip();
      context.fillStyle = shade.color;
      context.font = `12px ${shade.fontFamily}`;
      context.fillText(names[index], x + 10, y + 20, width - gap - 16);
      context.font = `600 15px ${shade.fontFamily}`;
      context.fillText(share === undefined ? "No figures" : percent(share), x + 10, y + 40);
      context.restore();
    });
  }

  /** @param {MouseEvent} event */
  #indexAt({ offsetX, offsetY }) {
    const { columns, width, height } = this.#grid;
    const column = Math.floor(offsetX / width);
    const index = Math.floor(offsetY / height) * columns + column;
    return column < columns && index < this.#agents.length ? index : -1;
  }

  /** @param {number} index Or -1 for none. */
  #pick(index) {
    const { columns, width, height } = this.#grid;
    const agent = this.#agents[(this.#picked = index)];
    const gap = this.#agents.length <= MAX_TILES ? 6 : 1;
    this.#ring.hidden = !agent;
    this.#ring.style.cssText = `left: ${(index % columns) * width}px; top: ${Math.floor(index / columns) * height}px;
      width: ${width - gap}px; height: ${height - gap}px; border-radius: ${gap}px`;
    update(this.#readout, agent ? describe(agent) : this.#agents.length > 0 && "Point at an agent for its figures, or use the arrow keys.");
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const [{ columns }, total] = [this.#grid, this.#agents.length];
    /** @type {Record<string, number>} */
    const moves = {
      ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns,
      PageUp: -10 * columns, PageDown: 10 * columns, Home: -total, End: total,
    };
    if (event.key === "Enter") this.#open(this.#picked);
    if (!(event.key in moves) || event.altKey) return;
    event.preventDefault();
    this.#pick(Math.max(0, Math.min(total - 1, this.#picked + moves[event.key])));
  }

  /** @param {number} index */
  #open(index) {
    if (this.#agents[index]) location.hash = href({ agent: this.#agents[index].agent_id });
  }
}

/** @param {number} total @param {number} room */
function layOut(total, room) {
  if (total <= MAX_TILES) {
    const columns = Math.max(1, Math.min(Math.max(total, 3), Math.floor(room / TILE.width)));
    return { columns, width: Math.floor(room / columns), height: TILE.height };
  }
  const side = Math.max(CELL.smallest, Math.min(CELL.largest, Math.floor(Math.sqrt((room * PREFERRED_HEIGHT) / total))));
  return { columns: Math.floor(room / side), width: side, height: side };
}

/** @param {Api.Agent} agent */
function attributes(agent) {
  return Object.entries(agent.attributes).map(([name, value]) => `${name}:${value}`).join(" ");
}

/** @param {Api.Agent} agent */
function describe(agent) {
  const state = [agent.reporting ? count(agent.containers, "container") : "not reporting", agent.active === false && "inactive", attributes(agent)];
  const figures = RESOURCE_NAMES.map((name) => {
    const [{ title, show }, { used, allocated, capacity } = {}] = [RESOURCES[name], agent[name]];
    return h("span", {}, `${title}: ${show(used)} used, ${show(allocated)} allocated of ${show(capacity)}`);
  });
  return [h("span", {}, h("strong", {}, agent.hostname), ` · ${state.filter(Boolean).join(" · ")}`), ...figures];
}
