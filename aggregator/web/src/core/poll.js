// Repeats a load for as long as its view is shown, without crowding a slow aggregator.

import { hasCode } from "./api.js";
import { loads } from "./freshness.js";

/** The pause after a load is this many times as long as loads take, up to a limit. */
const REST_FACTOR = 5;
const LONGEST_REST_MS = 10_000;
/** Figures are stale once their refresh is overdue by this much, or by twice as long as loads take. */
const PATIENCE_MS = 3000;
const FIRST_PATIENCE_MS = 8000;
const FIRST_RETRY_MS = 1000;
const LONGEST_RETRY_MS = 4000;

/** Whether asking again cannot help. @param {unknown} error */
export function isFinal(error) {
  return hasCode(error, "PERMISSION_DENIED", "UNAUTHENTICATED", "INVALID_ARGUMENT", "OUT_OF_RANGE");
}

/** @param {number} failures In a row, from 1. */
export function retryMs(failures) {
  return Math.min(FIRST_RETRY_MS * 2 ** (failures - 1), LONGEST_RETRY_MS);
}

/** Waits that long, and then until the tab is visible. An abort ends the wait. @param {number} ms @param {AbortSignal} signal */
export async function rest(ms, signal) {
  if (signal.aborted) return;
  const over = new AbortController();
  let timer = 0;
  await new Promise((resolve) => {
    signal.addEventListener("abort", resolve, { signal: over.signal });
    timer = setTimeout(() => {
      if (document.hidden) document.addEventListener("visibilitychange", resolve, { signal: over.signal });
      else resolve(undefined);
    }, ms);
  });
  clearTimeout(timer);
  over.abort();
}

/** Gives a function that aborts the signal it gave last, and gives a new one. @param {AbortSignal} parent */
export function turns(parent) {
  let current = new AbortController();
  return () => {
    current.abort();
    current = new AbortController();
    return AbortSignal.any([parent, current.signal]);
  };
}

/**
 * Gives a function that drops the load under way and loads at once.
 * @param {AbortSignal} signal
 * @param {{ report(error?: unknown): void }} panel Is told how each load went.
 * @param {(signal: AbortSignal) => Promise<number>} load Gives the milliseconds until it is next due.
 */
export function poll(signal, panel, load) {
  const nextTurn = turns(signal);
  const figures = { loadedAt: 0, staleAt: Date.now() + FIRST_PATIENCE_MS };
  let lastMs = Infinity;
  const forget = () => void loads.delete(figures);
  if (!signal.aborted) loads.add(figures);
  signal.addEventListener("abort", forget);

  /** Gives the pause until the next load. @param {AbortSignal} turn */
  const loadOnce = async (turn) => {
    const askedAt = Date.now();
    const dueMs = await load(turn);
    turn.throwIfAborted();
    // One stall says nothing about the next load, so the quicker of the last two counts.
    const usualMs = Math.min(lastMs, (lastMs = Date.now() - askedAt));
    const restMs = Math.max(dueMs, Math.min(REST_FACTOR * usualMs, LONGEST_REST_MS));
    [figures.loadedAt, figures.staleAt] = [Date.now(), Date.now() + restMs + Math.max(PATIENCE_MS, 2 * usualMs)];
    if (restMs < Infinity) loads.add(figures);
    else forget();
    return restMs;
  };

  const restart = async () => {
    const turn = nextTurn();
    for (let failures = 0; !turn.aborted; ) {
      let restMs;
      try {
        restMs = await loadOnce(turn);
        failures = 0;
        panel.report();
      } catch (error) {
        if (turn.aborted) return;
        panel.report(error);
        if (isFinal(error)) return forget();
        restMs = retryMs(++failures);
      }
      if (restMs === Infinity) return;
      await rest(restMs, turn);
    }
  };
  void restart();
  return restart;
}
