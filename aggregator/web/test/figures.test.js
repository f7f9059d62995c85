import assert from "node:assert/strict";
import { test } from "node:test";

import { shortHostnames } from "../src/core/format.js";
import { withinLife } from "../src/parts/trends.js";

test("long host names keep the part that differs", () => {
  const prod = (number, site = "dc1") => `mesos-agent-prod-${number}.${site}.example.com`;
  assert.deepEqual(shortHostnames([prod("07"), prod("12")]), ["…agent-prod-07", "…agent-prod-12"]);
  assert.deepEqual(shortHostnames([prod("07"), prod("07", "dc2")]), ["…prod-07.dc1", "…prod-07.dc2"]);
  assert.deepEqual(shortHostnames(["agent-1", "agent-2"]), ["agent-1", "agent-2"]);
});

test("a short run's chart has its own figures, not means over steps that it only touched", () => {
  const run = { started_at: new Date(1750).toISOString(), ended_at: new Date(2950).toISOString(), allocated_cpus: 1 };
  const steps = [0, 0.25, 0.95, 0].map((share, second) => ({ from: second * 1000, to: second * 1000 + 1000, allocated: share, used: share / 2 }));
  assert.deepEqual(withinLife(steps, run, "cpu").map(({ from, to, used, allocated }) => [from, to, used, allocated]), [[1750, 2000, 0.5, 1], [2000, 2950, 0.5, 1]]);
});
