// The lines that are on the page: a window of bounded size onto a file.

import { h } from "../core/dom.js";

/** @import { Line } from "./lines.js" */

const MAX_LINES = 3000;
const MAX_CHARACTERS = 1 << 20;

/** @param {Line} line */
export function lineElement({ text, gap, isRedrawn }) {
  return h("div", { class: gap && "gap", hidden: isRedrawn }, text);
}

export class LineWindow {
  /** @type {Line[]} */
  #lines = [];
  /** The offsets of the first line, and after the last. */
  start = 0;
  end = 0;
  element = h("div", "lines");

  /** @param {number} offset */
  reset(offset) {
    [this.#lines, this.start, this.end] = [[], offset, offset];
    this.element.replaceChildren();
  }

  get isEmpty() {
    return this.#lines.length === 0;
  }

  /** A gap of unknown length takes up one offset, which is not its size. */
  get hasKnownSize() {
    return !this.#lines.some(({ gap }) => gap && gap.length === undefined);
  }

  /** Adds lines at the end, and drops what no longer fits from the start. @param {Line[]} lines */
  append(lines) {
    const all = this.#lines.concat(lines);
    const dropped = all.length - fitting(all.toReversed());
    for (let left = Math.min(dropped, this.#lines.length); left > 0; left--) this.element.firstChild?.remove();
    this.element.append(...all.slice(Math.max(dropped, this.#lines.length)).map(lineElement));
    this.#keep(all.slice(dropped));
  }

  /** Adds a step's lines at the start, and drops what no longer fits from the end. @param {Line[]} lines */
  prepend(lines) {
    const all = lines.concat(this.#lines);
    const kept = fitting(all);
    this.element.prepend(...lines.map(lineElement));
    for (let left = all.length - kept; left > 0; left--) this.element.lastChild?.remove();
    this.#keep(all.slice(0, kept));
  }

  /** The element of the line that holds an offset. @param {number} offset */
  elementAt(offset) {
    return this.element.children.item(this.#lines.findIndex((line) => line.end > offset));
  }

  /** @param {Line[]} lines */
  #keep(lines) {
    [this.#lines, this.start, this.end] = [lines, lines[0]?.offset ?? this.start, lines.at(-1)?.end ?? this.end];
  }
}

/** How many of the first lines fit. @param {Line[]} lines */
function fitting(lines) {
  let characters = 0;
  const over = lines.findIndex((line, index) => index >= MAX_LINES || (characters += line.text.length) > MAX_CHARACTERS);
  return over < 0 ? lines.length : over;
}
