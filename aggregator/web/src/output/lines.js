// Turns the bytes and gaps of a file into lines of text.

import { bytes } from "../core/format.js";

/**
 * A line, or a gap, from `offset` up to `end`.
 * @typedef {{ offset: number, end: number, text: string, gap?: Api.Gap, isRedrawn?: boolean }} Line
 */

/** A longer line is shown in pieces. */
const MAX_LINE_BYTES = 16 << 10;
const NEWLINE = 10;
const CARRIAGE_RETURN = 13;

/** @type {Record<string, string>} */
const GAP_REASONS = {
  ROTATED: "rotated away before it was read",
  TRUNCATED: "the file was cut short before it was read",
  DELETED: "the file was deleted before it was read",
  EXPIRED: "it has passed retention",
  EVICTED: "it gave way when the archive ran out of space",
  CAPPED: "the run passed its cap on archived output",
  NOT_ARCHIVED: "it is not archived, and the sandbox could not be read",
  DAMAGED: "the archive is damaged here",
  UNREADABLE: "the sidecar could not open the file",
  CONTAINER_LOGGER: "the agent's container logger put nothing in the sandbox",
};

const decoder = new TextDecoder();
/* eslint-disable no-control-regex -- control characters are what these look for */
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;
const CONTROLS = /[\x00-\x08\x0b-\x1f]/g;
/* eslint-enable no-control-regex */

/** Control characters as their symbols. @param {string} text */
export function withSymbols(text) {
  return text.replace(CONTROLS, (control) => String.fromCharCode(0x2400 + control.charCodeAt(0)));
}

/** A line as a terminal would leave it: without colour codes, and in its last state if it was redrawn. @param {Uint8Array} data */
function readable(data) {
  return withSymbols(decoder.decode(data).replace(TERMINAL_CODES, "").split(/[\r\n]/).findLast(Boolean) ?? "");
}

/** @param {string} base64 */
export function decode(base64) {
  const text = atob(base64);
  const data = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) data[index] = text.charCodeAt(index);
  return data;
}

/** @param {Api.Gap} gap @returns {Line} */
export function gapLine(gap) {
  const [offset, amount] = [Number(gap.offset), gap.length === undefined ? "An unknown amount" : bytes(Number(gap.length))];
  const text = `${amount} of output is missing here: ${GAP_REASONS[gap.reason] ?? gap.reason}`;
  return { offset, end: offset + Number(gap.length ?? 1), text, gap };
}

/** Cuts data, which arrives cut anywhere, at its newlines. */
export class Cutter {
  #rest = new Uint8Array();
  /** Where the bytes that are not yet in a line begin. */
  offset = 0;

  /** The lines that an event completes. @param {Api.OutputEvent} event @param {number} [until] Later bytes are left out. */
  take({ start, data, gap, end }, until = Infinity) {
    if (start) [this.offset, this.#rest] = [Number(start.offset), new Uint8Array()];
    if (data) return this.#cut(decode(data.data).subarray(0, Math.max(0, until - Number(data.offset))));
    if (!gap && (!end || end.reason === "MORE_MAY_FOLLOW")) return [];
    const lines = [...this.unfinished(), ...(gap ? [gapLine(gap)] : [])];
    [this.offset, this.#rest] = [lines.at(-1)?.end ?? this.offset, new Uint8Array()];
    return lines;
  }

  /** How far the file has been read. */
  get position() {
    return this.offset + this.#rest.length;
  }

  /** The line that has no newline yet, if there is one. @returns {Line[]} */
  unfinished() {
    return this.#rest.length ? [{ offset: this.offset, end: this.position, text: readable(this.#rest) }] : [];
  }

  /** @param {Uint8Array} more */
  #cut(more) {
    let data = new Uint8Array(this.#rest.length + more.length);
    data.set(this.#rest);
    data.set(more, this.#rest.length);
    /** @type {Line[]} */
    const lines = [];
    for (let length; (length = lineLength(data)) > 0; data = data.subarray(length)) {
      // A piece that ends where the line is redrawn has only past states.
      const isRedrawn = data[length - 1] === CARRIAGE_RETURN;
      lines.push({ offset: this.offset, end: (this.offset += length), text: isRedrawn ? "" : readable(data.subarray(0, length)), isRedrawn });
    }
    this.#rest = data;
    return lines;
  }
}

/** Of the first line, or 0 if it is unfinished. @param {Uint8Array} data */
function lineLength(data) {
  const newline = data.subarray(0, MAX_LINE_BYTES).indexOf(NEWLINE);
  if (newline >= 0 || data.length <= MAX_LINE_BYTES) return newline + 1;
  const redrawn = data.subarray(0, MAX_LINE_BYTES - 1).findLastIndex((byte, at) => byte === CARRIAGE_RETURN && ![CARRIAGE_RETURN, NEWLINE].includes(data[at + 1]));
  if (redrawn >= 0) return redrawn + 1;
  // Back to the start of a UTF-8 character.
  let length = MAX_LINE_BYTES;
  while (length > MAX_LINE_BYTES - 3 && (data[length] & 0xc0) === 0x80) length--;
  return length;
}
