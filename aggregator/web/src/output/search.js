// Searches one file on the aggregator, so that only the matches travel.

import { h, update } from "../core/dom.js";
import { count, moment } from "../core/format.js";
import { explain } from "../parts/controls.js";
import { excerpt, patternOf, searchPages } from "./matches.js";

/** @import { File } from "./read.js" */

const MAX_MATCHES = 500;

/** @param {File} file @param {string} words @param {AbortSignal} signal @param {(offset: number, found: string) => void} open */
export function searchResults(file, words, signal, open) {
  const [status, list] = [h("p", { class: "status", role: "status" }, "Searching…"), h("div", "found-lines")];

  /** @param {Api.Match} match */
  const row = (match) => {
    const { element, found } = excerpt(match);
    const click = () => {
      list.querySelector("[aria-current]")?.removeAttribute("aria-current");
      button.setAttribute("aria-current", "true");
      open(Number(match.offset), found);
    };
    const button = h("button", { type: "button", click }, h("span", "time", moment(Date.parse(match.time))), element);
    return button;
  };
  const search = async () => {
    const lines = () => count(list.children.length, "matching line");
    const missing = [];
    for await (const page of searchPages({ ...file, ...patternOf(words), page_size: MAX_MATCHES }, signal)) {
      // A container id also selects the containers nested in it.
      const own = page.matches.filter(({ source }) => !file.run || source.container_id === file.run);
      list.append(...own.slice(0, MAX_MATCHES - list.children.length).map(row));
      missing.push(...page.not_searched.map(({ summary }) => summary));
      if (list.children.length === MAX_MATCHES) return `The newest ${lines()}. Narrow the search to see earlier ones.`;
      update(status, `Searching… ${lines()} so far`);
    }
    return [`${list.children.length ? lines() : "No line matches"} in all of the archived ${file.file}.`, ...missing].join(" ");
  };
  search().catch((error) => `The search stopped. ${explain(error)}`).then((words) => update(status, words));
  return h("div", "results", status, list);
}
