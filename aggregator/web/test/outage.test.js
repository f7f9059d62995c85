// The page while its daemons fail. They are processes of their own, beside the demo's agents.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { launch, panel, shows, withPage } from "./browser.js";
import { freeAddress, start, startDemo, stopAll } from "./daemons.js";

let browser, origin, agents, aggregator, sidecars;

before(async () => {
  const [[, master], address] = [await startDemo(), await freeAddress()];
  origin = `http://${address}`;
  agents = (await (await fetch(`${master}/master/state-summary`)).json()).slaves;
  aggregator = start("aggregator", "--listen", address, "--data-dir", "data", "--master", master);
  sidecars = agents.slice(0, 2).map(startSidecar);
  while (!(await fetch(`${origin}/readyz`).catch(() => undefined))?.ok) await sleep(100);
  browser = await launch();
});

after(async () => {
  await browser?.close();
  await stopAll();
});

function startSidecar({ pid, hostname }) {
  return start("sidecar", "--agent", pid.split("@")[1], "--aggregator", origin, "--state-dir", hostname);
}

const says = (page, word) => page.locator("#connection").getByText(word, { exact: true }).waitFor();

test("an agent with no sidecar is unknown and not idle, and a first hour is not an empty cluster", () =>
  withPage(browser, origin, {}, async (page) => {
    await page.goto(origin);
    await shows(panel(page, "Coverage"), "2 of 3 agents reporting");
    await says(page, "Incomplete");
    await shows(panel(page, "Advice"), "/shop/");
    await page.goto(`${origin}/#/agent/${agents[2].id}`);
    await shows(panel(page, "Tasks"), "No sidecar reports for this agent");
    await shows(panel(page, "CPU"), "not measured");
    await shows(panel(page, "Findings"), /no sidecar/i);
    startSidecar(agents[2]);
    await says(page, "Live");
  }));

test("a stalled aggregator makes the page stale, and its return makes it live", (t) =>
  withPage(browser, origin, {}, async (page) => {
    await page.goto(origin);
    await says(page, "Live");
    aggregator.kill("SIGSTOP");
    const stoppedAt = Date.now();
    await says(page, "Stale");
    t.diagnostic(`stale after ${Date.now() - stoppedAt} ms`);
    await shows(page.getByRole("alert"), "Some figures are from");
    await shows(panel(page, "Frameworks"), "marathon");
    await page.getByRole("link", { name: "Cost", exact: true }).click();
    await says(page, "Waiting");
    await sleep(stoppedAt + 30_000 - Date.now());
    aggregator.kill("SIGCONT");
    // These sidecars leave the ends of older runs to the demo's own for their first two minutes.
    await says(page, "Live");
  }));

test("stopped sidecars are each told with their own age, and their figures are not called live", () =>
  withPage(browser, origin, {}, async (page) => {
    await page.goto(origin);
    await says(page, "Live");
    sidecars[0].kill();
    await says(page, "Partly stale");
    await shows(panel(page, "Coverage"), /Some figures are \d+ s old/);
    sidecars[1].kill();
    const finding = panel(page, "Findings").locator("li", { hasText: /not connected/ }).filter({ hasText: agents[0].hostname }).filter({ hasText: agents[1].hostname });
    const ages = (await finding.innerText()).match(/\d+ ?(s|seconds|min)\b/g);
    assert.equal(new Set(ages).size, 2, await finding.innerText());
    for (const view of ["Failures", "Cost"]) {
      await page.getByRole("link", { name: view, exact: true }).click();
      await page.getByRole("heading", { name: view, exact: true }).waitFor();
      await page.locator("#connection").getByText(/Partly stale|Incomplete/).waitFor();
    }
  }));
