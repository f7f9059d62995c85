import assert from "node:assert/strict";
import { EventEmitter, once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { staleSince } from "../src/core/freshness.js";
import { poll } from "../src/core/poll.js";

/** Polls with a load that takes so long and is due again at once. Gives what emits its starts. */
function polling(t, { hidden, loadMs }) {
  globalThis.document = Object.assign(new EventTarget(), { hidden });
  const [stop, loads] = [new AbortController(), new EventEmitter()];
  t.after(() => stop.abort());
  poll(stop.signal, { report() {} }, () => {
    loads.emit("start");
    return sleep(loadMs, 0);
  });
  return loads;
}

test("a slow aggregator is left alone for several times as long as it took", async (t) => {
  const started = performance.now();
  await once(polling(t, { hidden: false, loadMs: 50 }), "start");
  assert.ok(performance.now() - started > 250);
});

test("one stall is followed by the usual pause, and the figures are stale while it lasts", async (t) => {
  t.mock.timers.enable({ apis: ["setTimeout", "Date"], now: 1 });
  globalThis.document = Object.assign(new EventTarget(), { hidden: false });
  const [stop, answers] = [new AbortController(), []];
  t.after(() => stop.abort());
  const pass = async (ms) => {
    t.mock.timers.tick(ms);
    await new Promise(setImmediate);
  };
  poll(stop.signal, { report() {} }, () => new Promise((resolve) => answers.push(() => resolve(2000))));
  answers[0]();
  for (const ms of [0, 2000]) await pass(ms);
  assert.equal(staleSince(), undefined);
  await pass(3001);
  assert.equal(staleSince(), 1);
  await pass(37_000);
  answers[1]();
  for (const ms of [0, 2000]) await pass(ms);
  assert.deepEqual([staleSince(), answers.length], [undefined, 3]);
});

test("a hidden tab asks nothing more until it is shown", async (t) => {
  const again = once(polling(t, { hidden: true, loadMs: 0 }), "start");
  assert.equal(await Promise.race([again, sleep(200, "quiet")]), "quiet");
  document.hidden = false;
  document.dispatchEvent(new Event("visibilitychange"));
  await again;
});
