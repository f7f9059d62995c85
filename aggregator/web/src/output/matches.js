// What the search of one file and the search of all tasks share.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { withSymbols } from "./lines.js";

/** Of a matching line, this many characters are shown before the match, and this many after it. */
const EXCERPT = { before: 40, after: 300 };
/** An address holds at most this much of a match. */
const MAX_MARK = 100;
/** A page ends this soon, so that a long search shows its progress. */
const PAGE_SECONDS = 2;

/** Words between slashes are a regular expression. Others match as they are, in either case. @param {string} words */
export function patternOf(words) {
  const expression = /^\/(.+)\/$/.exec(words)?.[1];
  return expression ? { pattern: expression } : { pattern: words, fixed_string: true, ignore_case: true };
}

/** @param {import("../core/api.js").Query} query @param {AbortSignal} signal @returns {AsyncGenerator<Api.Search, void>} */
export async function* searchPages(query, signal, page_token = "") {
  do {
    /** @type {Api.Search} */
    const page = await call("output/search", { ...query, time_limit_seconds: PAGE_SECONDS, page_token }, signal);
    page_token = page.next_page_token;
    yield page;
  } while (page_token);
}

/** The part of a line around its first match, and the words that match. @param {Api.Match} match */
export function excerpt({ line, highlights: [first] }) {
  const data = new TextEncoder().encode(line);
  const part = (/** @type {number} */ start, /** @type {number} */ end) => new TextDecoder().decode(data.subarray(start, end));
  const { start, end } = first ?? { start: 0, end: 0 };
  // Of a line that was redrawn, the state that matches.
  const [before, found, after] = [part(0, start).split("\r").at(-1) ?? "", part(start, end), part(end, data.length).split("\r")[0]].map(withSymbols);
  const element = h("span", "excerpt",
    (before.length > EXCERPT.before ? "…" : "") + before.slice(-EXCERPT.before),
    found !== "" && h("mark", {}, found.slice(0, EXCERPT.after)),
    after.slice(0, EXCERPT.after));
  return { element, found: [...found].slice(0, MAX_MARK).join("") };
}
