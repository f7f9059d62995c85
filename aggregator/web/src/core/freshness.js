// Whether the figures on show are still current. Each repeated load keeps its entry here.

/** Samples that are older than this are no longer live. */
const OLD_SAMPLE_SECONDS = 20;

/** `loadedAt` is 0 until the first answer. @type {Set<{ loadedAt: number, staleAt: number }>} */
export const loads = new Set();

/** What the aggregator itself says is wrong with its figures. @type {{ label: string }} */
export const caveat = { label: "" };

const overdue = () => [...loads].filter(({ staleAt }) => staleAt < Date.now());

/** When the oldest of the overdue figures were loaded, if any are overdue. */
export function staleSince() {
  const times = overdue().map(({ loadedAt }) => loadedAt).filter(Boolean);
  return times.length ? Math.min(...times) : undefined;
}

/** Whether a first answer is overdue. */
export function isWaiting() {
  return overdue().some(({ loadedAt }) => !loadedAt);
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
