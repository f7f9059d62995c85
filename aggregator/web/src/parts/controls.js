// The small pieces that views are made of.

import { hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { sentence } from "../core/format.js";
import { href, saveSetting, setting } from "../core/route.js";

/** @import { Child } from "../core/dom.js" */

const TYPING_PAUSE_MS = 250;

/** A titled box, which shows that it is loading until its first content or failure. */
export class Panel {
  /** @param {string} title @param {Child[]} tools */
  constructor(title, ...tools) {
    this.subtitle = h("span", "subtitle");
    this.problem = h("p", { class: "problem", role: "status", hidden: true });
    this.body = h("div", "body");
    this.tools = h("div", "tools", tools);
    const header = h("header", {}, h("h2", {}, title), this.subtitle, this.tools);
    const attributes = { class: "panel", "aria-label": title, "aria-busy": "true" };
    this.element = h("section", attributes, header, this.problem, this.body);
  }

  /** @param {(Child | Child[])[]} content */
  show(...content) {
    update(this.body, ...content);
  }

  /** Says how a load went. What is shown stays. @param {unknown} [error] */
  report(error) {
    // The frame tells of a lost connection, once for all panels.
    if (hasCode(error, "UNREACHABLE", "UNAUTHENTICATED")) return;
    this.element.removeAttribute("aria-busy");
    this.problem.hidden = error === undefined;
    this.problem.classList.toggle("denied", hasCode(error, "PERMISSION_DENIED"));
    update(this.problem, error !== undefined && explain(error));
  }
}

/** @param {unknown} error */
export function explain(error) {
  return sentence(error instanceof Error ? error.message : String(error));
}

/** A view's title, with the trail that leads to it. */
export class Heading {
  /** @param {Child[]} tools */
  constructor(...tools) {
    this.trail = h("nav", { class: "trail", "aria-label": "Breadcrumb" });
    this.title = h("h1", { tabindex: -1 });
    this.aside = h("span", "aside");
    const words = h("div", "words", this.trail, h("div", "title", this.title, this.aside));
    this.element = h("div", "heading", words, tools);
  }

  /** @param {string} title @param {[string, Api.Selector][]} trail @param {Child[]} aside */
  show(title, trail, ...aside) {
    document.title = `${title} · Sidelight`;
    update(this.title, title);
    update(this.trail, trail.map(([name, selector]) => link(name, selector)));
    update(this.aside, aside);
  }
}

/** @param {string} name @param {Api.Selector} selector @param {import("../core/route.js").Settings} [settings] */
export function link(name, selector, settings) {
  // The ends of long ids tell them apart more often than the rest of the UUID in their middle does.
  const short = name.replace(/([0-9a-f]{8})(-[0-9a-f]{4}){3}-[0-9a-f]{12}\.?/g, "$1…");
  return h("a", { href: href(selector, settings), title: name }, short);
}

/** @param {string} label @param {() => unknown} click @param {string} [kind] */
export function button(label, click, kind) {
  return h("button", { type: "button", class: kind, "data-key": label, click }, label);
}

/** @param {string} tone @param {string} label @param {string} [title] */
export function badge(tone, label, title) {
  return h("span", { class: `badge ${tone}`, title }, label);
}

/** @param {(Child | Child[])[]} words */
export function empty(...words) {
  return h("p", "empty", ...words);
}

/**
 * A row of buttons of which one is pressed. The choice is kept in the address.
 * @param {{ name: string, label: string, options: Record<string, string>, fallback?: string }} choice
 * @param {() => void} onChange
 */
export function choice({ name, label, options, fallback = Object.keys(options)[0] }, onChange) {
  const element = h("div", { class: "choice", role: "group", "aria-label": label });
  const value = () => (Object.hasOwn(options, setting(name)) ? setting(name) : fallback);
  const choose = (/** @type {string} */ option) => {
    saveSetting(name, option);
    mark(option);
    onChange();
  };
  const mark = (pressed = value()) => {
    const option = (/** @type {[string, string]} */ [key, words]) =>
      h("button", { type: "button", "aria-pressed": String(key === pressed), click: () => choose(key) }, words);
    update(element, Object.entries(options).map(option));
  };
  mark();
  return { element, value, mark };
}

/** A search field whose words are kept in the address. @param {string} name @param {string} label @param {() => void} onChange */
export function searchField(name, label, onChange) {
  let pause = 0;
  const field = h("input", { type: "search", placeholder: label, "aria-label": label, spellcheck: "false" });
  field.value = setting(name);
  field.addEventListener("input", () => {
    clearTimeout(pause);
    pause = setTimeout(() => {
      if (!field.isConnected) return;
      saveSetting(name, field.value);
      onChange();
    }, TYPING_PAUSE_MS);
  });
  return field;
}

/** Use in front of allocation, both as parts of `all`. @param {Api.Amounts} amounts @param {number} [all] */
export function bar({ used, allocated }, all = Math.max(used ?? 0, allocated ?? 0)) {
  const part = (/** @type {string} */ kind, amount = 0) =>
    h("span", { class: kind, style: `width: ${Math.min(100, (100 * amount) / (all || 1)).toFixed(1)}%`, hidden: !amount });
  return h("span", { class: "bar", "aria-hidden": "true" }, part("allocated", allocated), part("used", used));
}

/** @param {(string | HTMLElement)[]} headings @param {HTMLElement[]} rows @param {string} kind */
export function table(headings, rows, kind) {
  const cells = headings.map((heading) => (typeof heading === "string" ? h("th", { scope: "col" }, heading) : heading));
  return h("div", "scrolls", h("table", kind, h("thead", {}, h("tr", {}, cells)), h("tbody", {}, rows)));
}

/** Rows must not move while someone is about to pick one, or has selected text in them. @param {Element} container */
export function isBeingPicked(container) {
  const selection = getSelection();
  const isSelected = selection !== null && !selection.isCollapsed && container.contains(selection.anchorNode);
  return isSelected || container.querySelector("tbody:hover, tbody :focus-visible") !== null;
}

/** What the aggregator says is missing from an answer. @param {string[]} sentences */
export function warnings(sentences) {
  return h("div", {}, sentences.map((words) => h("p", "caution", withCode(sentence(words)))));
}

/** Sets what stands between backticks, and flags, as code. @param {string} words */
export function withCode(words) {
  return words.split(/(`[^`]+`|(?<=\s)--[a-z]\S*\w)/).map((part, index) => (index % 2 ? h("code", {}, part.replaceAll("`", "")) : part));
}
