// The runs that failed, counted by cause and then one by one.

import { h } from "../core/dom.js";
import { LAST_OPTIONS } from "../core/format.js";
import { turns } from "../core/poll.js";
import { pageHref, setting } from "../core/route.js";
import { Heading, badge, choice } from "../parts/controls.js";
import { failuresPanel } from "../parts/failures.js";
import { causeName } from "../parts/outcome.js";
import { runTable } from "../parts/run-table.js";
import { watchCoverage } from "../parts/status.js";

const MAX_GROUPS = 20;

/** @param {AbortSignal} signal */
export function failuresView(signal) {
  const selector = Object.fromEntries(["framework", "app", "agent"].filter((field) => setting(field)).map((field) => [field, setting(field)]));
  const cause = setting("cause") || undefined;
  const period = choice({ name: "since", label: "Period", options: LAST_OPTIONS, fallback: "24h" }, () => build());
  const [heading, body, nextTurn] = [new Heading(period.element), h("div", "stack"), turns(signal)];
  const narrowing = [selector.app ?? (selector.framework && "One framework"), selector.agent && "One agent", cause && causeName(cause)].filter(Boolean);

  const build = () => {
    const [since, turn] = [period.value(), nextTurn()];
    const everything = narrowing.length > 0 && h("a", { href: pageHref("failures", { since }) }, "Show all failures");
    heading.show("Failures", [], ...narrowing.map((words) => badge("", String(words))), everything);
    body.replaceChildren(
      ...(cause ? [] : [failuresPanel({ selector, since, most: MAX_GROUPS }, turn)]),
      runTable({ title: "Failed runs", selector, only: { failed: true, since, cause } }, turn),
    );
  };
  build();
  watchCoverage(selector, signal);
  return [heading.element, body];
}
