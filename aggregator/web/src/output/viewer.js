// Shows one file: follows its end, or moves through it a step at a time.

import { events, hasCode } from "../core/api.js";
import { h, update } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { isFinal, rest, retryMs, turns } from "../core/poll.js";
import { button } from "../parts/controls.js";
import { Cutter } from "./lines.js";
import { STEP_BYTES, STEP_LINES, brokenOff, linesAfter, linesBefore, wholeGap } from "./read.js";
import { LineWindow, lineElement } from "./window.js";

/** @import { Line } from "./lines.js" */
/** @import { File } from "./read.js" */

/** Lines that arrive are drawn together, this often. */
const DRAW_EVERY_MS = 100;
/** Scrolling further than this from the end stops following. */
const SLACK_PIXELS = 24;
/** A piece with fewer characters than this is the last of its line. */
const LONG_PIECE = 2048;

export class Viewer {
  #window = new LineWindow();
  #above = h("div", "edge");
  #unfinished = h("div", "lines");
  #below = h("div", "edge");
  /** Set when the window reaches the end of the file. @type {Api.End | undefined} */
  #end;
  #isShared = false;
  #lastTop = 0;
  #file;
  #nextTurn;
  #onChange;
  isFollowing = false;
  element = h("div", { class: "log", tabindex: 0, role: "group", "aria-label": "Lines of output", scroll: () => this.#scrolled() },
    this.#above, this.#window.element, this.#unfinished, this.#below);

  /** @param {File} file @param {AbortSignal} signal @param {(error?: unknown) => void} onChange */
  constructor(file, signal, onChange) {
    this.#file = file;
    this.#nextTurn = turns(signal);
    this.#onChange = onChange;
    // Browsers allow a server few connections, so a hidden tab gives its own back.
    document.addEventListener("visibilitychange", () => this.isFollowing && !this.hasEnded && this.follow(), { signal });
  }

  get hasEnded() {
    return this.#end !== undefined && this.#end.reason !== "MORE_MAY_FOLLOW";
  }

  /** In a few words, what is on show. */
  get summary() {
    const { start, end } = this.#window;
    const isAtEnd = this.isFollowing || this.#end !== undefined;
    const part = start === 0 && isAtEnd ? bytes(end) : isAtEnd ? `the last ${bytes(end - start)} of ${bytes(end)}` : `${bytes(end - start)} from ${start ? bytes(start) : "the start"}`;
    return [end > 0 && this.#window.hasKnownSize && part, this.#isShared && "shared with the executor's other tasks"].filter(Boolean).join(" · ");
  }

  /** Shows the end of the file, and what is added to it. */
  async follow() {
    const signal = this.#nextTurn();
    [this.isFollowing, this.#end] = [true, undefined];
    if (document.hidden) return;
    for (let failures = 0; !signal.aborted; ) {
      try {
        return await this.#stream(signal, () => (failures = 0));
      } catch (error) {
        if (signal.aborted) return;
        this.#onChange(error);
        if (isFinal(error) || hasCode(error, "NOT_FOUND", "FAILED_PRECONDITION")) return;
        await rest(retryMs(++failures), signal);
      }
    }
  }

  /** @param {AbortSignal} signal @param {() => void} onData */
  async #stream(signal, onData) {
    const cutter = new Cutter();
    /** @type {Line[]} */
    let waiting = [];
    let [timer, isFirst, isMidLine] = [0, true, false];
    const draw = () => {
      clearTimeout(timer);
      timer = 0;
      if (signal.aborted) return;
      if (isFirst) this.#window.reset(waiting[0]?.offset ?? cutter.offset);
      this.#window.append(waiting);
      [waiting, isFirst] = [[], false];
      this.#draw(cutter.unfinished());
      this.#scrollTo(this.element.scrollHeight);
    };
    for await (const event of events("output/read", { ...this.#file, tail_bytes: STEP_BYTES, follow: true }, signal)) {
      if (event.start) [this.#isShared, isMidLine] = [event.start.source.shared, event.start.offset !== "0"];
      else onData();
      const lines = cutter.take(event);
      if (isMidLine && lines.length) {
        if (lines[0].gap) lines[0] = await wholeGap(this.#file, lines[0], signal);
        else lines.shift();
        isMidLine = false;
      }
      waiting = waiting.concat(lines);
      // More came between two drawings than anyone could read, so the window starts afresh.
      if (waiting.length > STEP_LINES) [waiting, isFirst] = [waiting.slice(-STEP_LINES), true];
      this.#end = event.end;
      if (event.end) return draw();
      timer ||= setTimeout(draw, DRAW_EVERY_MS);
    }
    throw brokenOff();
  }

  pause() {
    this.#nextTurn();
    this.isFollowing = false;
    this.#draw();
  }

  /** Shows the lines around an offset, and marks the words that were found there. @param {number} offset @param {string} [words] */
  goTo(offset, words = "") {
    return this.#step(async (signal) => {
      const [before, after] = [await linesBefore(this.#file, offset, signal), await linesAfter(this.#file, offset, signal)];
      // The offset is not one of this file's.
      if (offset > 0 && !after.lines.length && !after.unfinished.length) return this.follow();
      this.#window.reset(offset);
      this.#window.append([...before, ...after.lines]);
      this.#end = after.end;
      this.#draw(after.unfinished);
      const found = offset > 0 || words ? this.#mark(offset, words) : undefined;
      const top = (/** @type {Element} */ element) => element.getBoundingClientRect().top;
      this.#scrollTo(found ? this.element.scrollTop + top(found) - top(this.element) - this.element.clientHeight / 2 : 0);
      found?.scrollIntoView({ block: "nearest" });
    });
  }

  /** A long line is in several pieces, so the words may be in a later one. @param {number} offset @param {string} words */
  #mark(offset, words) {
    const all = [...this.#window.element.children, ...this.#unfinished.children];
    const first = this.#window.elementAt(offset) ?? this.#unfinished.firstElementChild;
    const pieces = first ? all.slice(all.indexOf(first)).filter((line) => !line.hasAttribute("hidden")) : [];
    const lastPiece = pieces.findIndex((line) => line.textContent.length < LONG_PIECE);
    const line = pieces.slice(0, lastPiece < 0 ? undefined : lastPiece + 1).find((line) => words && line.textContent.includes(words)) ?? pieces[0];
    line?.classList.add("found");
    const [text, at] = [line?.textContent ?? "", words ? (line?.textContent.indexOf(words) ?? -1) : -1];
    if (at < 0) return line;
    const mark = h("mark", {}, words);
    line.replaceChildren(text.slice(0, at), mark, text.slice(at + words.length));
    return mark;
  }

  #earlier() {
    return this.#step(async (signal) => {
      const { start, end } = this.#window;
      const lines = await linesBefore(this.#file, start, signal);
      this.#holdStill(start, () => {
        this.#window.prepend(lines);
        if (this.#window.end < end) this.#end = undefined;
        this.#draw(this.#window.end < end ? [] : undefined);
      });
    });
  }

  #later() {
    return this.#step(async (signal) => {
      const after = await linesAfter(this.#file, this.#window.end, signal);
      this.#holdStill(this.#window.end - 1, () => {
        this.#window.append(after.lines);
        this.#end = after.end;
        this.#draw(after.unfinished);
      });
    });
  }

  /** @param {(signal: AbortSignal) => Promise<void>} step */
  async #step(step) {
    const signal = this.#nextTurn();
    this.isFollowing = false;
    await step(signal).catch((error) => signal.aborted || this.#onChange(error));
  }

  /** Keeps the line at an offset where it is on the screen. @param {number} offset @param {() => void} change */
  #holdStill(offset, change) {
    const line = this.#window.elementAt(offset);
    const top = () => line?.getBoundingClientRect().top ?? 0;
    const before = top();
    change();
    this.#scrollTo(this.element.scrollTop + top() - before);
  }

  /** @param {number} top */
  #scrollTo(top) {
    this.element.scrollTop = top;
    this.#lastTop = this.element.scrollTop;
  }

  #scrolled() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    const hasLeftEnd = scrollTop < this.#lastTop && scrollHeight - scrollTop - clientHeight > SLACK_PIXELS;
    if (this.isFollowing && hasLeftEnd) this.pause();
  }

  /** @param {Line[]} [unfinished] */
  #draw(unfinished) {
    if (unfinished) update(this.#unfinished, unfinished.map(lineElement));
    const isEmpty = this.#window.isEmpty && !this.#unfinished.hasChildNodes() && this.#window.start === 0;
    this.element.classList.toggle("ended", this.hasEnded);
    update(this.#above, this.#window.start > 0 && [button("Load earlier", () => this.#earlier()), button("Go to the start", () => this.goTo(0))]);
    update(this.#below,
      this.hasEnded ? ending(this.#end?.reason, isEmpty, this.#file.file)
      : this.isFollowing ? isEmpty && `Nothing on ${this.#file.file} yet. New lines will appear here.`
      : [button("Load later", () => this.#later()), button("Go to the end", () => this.follow())]);
    this.#onChange();
  }
}

/** @param {string | undefined} reason @param {boolean} isEmpty @param {string} file */
function ending(reason, isEmpty, file) {
  if (reason === "NEVER_LAUNCHED") return "The task never launched, so it printed nothing.";
  if (reason === "NEVER_SEEN") return "No output of this task has been seen.";
  return isEmpty ? `It ended with nothing on ${file}.` : `End of ${file}`;
}
