// Whether the figures on show are still current. Each repeated load keeps its entry here.

/** Samples that are older than this are no longer live. */
const OLD_SAMPLE_SECONDS = 20;

/** @type {Set<{ loadedAt: number, staleAt: number }>} */
export const loads = new Set();

/** Loads that have had no answer at all, and when each becomes overdue. @type {Set<{ staleAt: number }>} */
export const firstLoads = new Set();

/** What the aggregator itself says is wrong with its figures. @type {{ label: string }} */
export const caveat = { label: "" };

/** When the oldest of the overdue figures were loaded, if any are overdue. */
export function staleSince() {
  const overdue = [...loads.values()].filter(({ staleAt }) => staleAt < Date.now());
  return overdue.length ? Math.min(...overdue.map(({ loadedAt }) => loadedAt)) : undefined;
}

export function isWaiting() {
  return [...firstLoads].some(({ staleAt }) => staleAt < Date.now());
}

/** @param {Api.Coverage} coverage */
export function hasOldSamples({ oldest_sample_age_seconds = 0 }) {
  return oldest_sample_age_seconds > OLD_SAMPLE_SECONDS;
}

/** @param {Api.Coverage} coverage */
export function noteCoverage(coverage) {
  const isStale = hasOldSamples(coverage) || coverage.outage === "DATABASE_AWAY";
  caveat.label = isStale ? "Partly stale" : coverage.agents_reporting < coverage.agents_expected ? "Incomplete" : "";
}
