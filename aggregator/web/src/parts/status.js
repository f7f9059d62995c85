// The word in the header that says how far the view can be trusted, and the banner when it cannot.

import { call, connection } from "../core/api.js";
import { update } from "../core/dom.js";
import { moment } from "../core/format.js";
import { caveat, isWaiting, loads, noteCoverage, staleSince } from "../core/freshness.js";
import { poll } from "../core/poll.js";

const EVERY_MS = 500;
const COVERAGE_EVERY_MS = 5000;

/** For a view whose own answers do not say whether the agents report. @param {Api.Selector} selector @param {AbortSignal} signal */
export function watchCoverage(selector, signal) {
  poll(signal, { report() {} }, async (turn) => {
    noteCoverage((await call("usage", { ...selector, page_size: 1 }, turn)).coverage);
    return COVERAGE_EVERY_MS;
  });
}

/** @param {HTMLElement} word @param {HTMLElement} banner */
export function showStatusIn(word, banner) {
  let [isSignedOut, isLost, wasStale, reachedAt] = [false, false, false, 0];

  const draw = () => {
    const since = staleSince();
    const [state, label] =
      isSignedOut ? ["idle", "Signed out"]
      : isLost ? ["lost", "Disconnected"]
      : since ? ["stale", "Stale"]
      : isWaiting() ? ["doubtful", "Waiting"]
      : caveat.label ? ["doubtful", caveat.label]
      : [...loads].some(({ loadedAt }) => loadedAt) ? ["live", "Live"]
      : ["idle", ""];
    document.body.dataset.connection = state;
    update(word, label);
    // A tab that was hidden is stale until its first answers come, which needs no banner.
    const warning =
      state === "lost" ? `The aggregator cannot be reached.${reachedAt ? ` What you see is from ${moment(reachedAt)}.` : ""} Trying again…`
      : since && wasStale ? `The aggregator is slow or failing. Some figures are from ${moment(since)}.`
      : "";
    wasStale = state === "stale" && !document.hidden;
    banner.hidden = !warning;
    update(banner, warning);
  };

  connection.addEventListener("lost", () => (isLost = true));
  connection.addEventListener("reached", () => ([isLost, reachedAt] = [false, Date.now()]));
  document.addEventListener("visibilitychange", draw);
  setInterval(draw, EVERY_MS);
  return {
    /** For a new view. @param {boolean} signedOut */
    reset(signedOut) {
      [isSignedOut, caveat.label] = [signedOut, ""];
      draw();
    },
  };
}
