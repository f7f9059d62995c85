// Runs that the demo does not have, played by the mock.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { find, launch, panel, press, shows, withPage } from "./browser.js";
import { run, startMock } from "./mock.js";

let browser, mock;

before(async () => ([browser, mock] = [await launch(), await startMock()]));
after(() => (mock.stop(), browser.close()));

const task = (task_id, outcome) => ({ task_id, name: "stage", app: "stage", labels: {}, outcome });

function playRuns(page, all) {
  return page.route("**/v1/runs?*", (route) => {
    const query = new URL(route.request().url()).searchParams;
    const runs = all.filter(({ container_id }) => !query.has("run") || container_id === query.get("run"));
    const size = Number(query.get("page_size"));
    return route.fulfill({ json: { runs: runs.slice(0, size), totals: { runs: runs.length }, crash_loops: [], groups: [], causes: [], next_page_token: size < runs.length ? "more" : "" } });
  });
}

test("a task that failed in an executor that lives on is shown as itself", () =>
  withPage(browser, mock.origin, {}, async (page) => {
    await playRuns(page, [{ ...run, tasks: [task("stage-1", { cause: "CAUSE_EXIT_CODE", failed: true, summary: "It broke." }), task("stage-2")] }]);
    await page.route("**/v1/output/search?*", (route) => route.fulfill({ json: { matches: [], counts: [], counts_by_time: [], not_searched: [], count_left_out: 0 } }));
    const opensStage1 = async (region) => {
      await panel(page, region).getByRole("link", { name: "stage-1" }).click();
      await page.getByRole("heading", { name: "stage-1", exact: true }).waitFor();
      await shows(page.locator(".outcome"), "It broke.");
      await page.getByRole("button", { name: "stderr", pressed: true }).waitFor();
    };
    await page.goto(`${mock.origin}/#/framework/f?run-find=stage-1`);
    await shows(panel(page, "Runs").locator("tbody"), "Failed");
    await opensStage1("Runs");
    await find(page, "stage-1");
    await opensStage1("Names and ids");
  }));

test("attempts are numbered, and opening one keeps the file and the rows", () =>
  withPage(browser, mock.origin, {}, async (page) => {
    await playRuns(page, Array.from({ length: 20 }, (_, index) => ({ ...run, container_id: `c${20 - index}`, tasks: [task("same")] })));
    await page.goto(`${mock.origin}/#/run/c20`);
    await press(page, "stderr");
    await press(page, "Show more");
    await panel(page, "Attempts").locator("tr", { hasText: "Attempt 10 " }).getByRole("link").click();
    await shows(panel(page, "Attempts").locator("tr[aria-current]"), "Attempt 10 ");
    await page.getByRole("button", { name: "stderr", pressed: true }).waitFor();
    assert.equal(await panel(page, "Attempts").locator("tbody tr").count(), 20);
  }));

test("a task that shares its executor has its own times, and not the executor's end", () =>
  withPage(browser, mock.origin, {}, async (page) => {
    const times = { started_at: "2026-03-01T10:00:00Z", ended_at: "2026-03-01T10:00:42Z" };
    const outcome = { cause: "CAUSE_OUT_OF_MEMORY", failed: true, summary: "The executor was killed." };
    await playRuns(page, [{ ...run, started_at: "2026-03-01T08:00:00Z", ended_at: "2026-03-01T12:00:00Z", outcome, tasks: [{ ...task("stage-1"), ...times }, task("stage-2")] }]);
    await page.goto(`${mock.origin}/#/framework/f/task/stage-1`);
    await shows(panel(page, "Summary"), /Ran for\s*42 s/);
    assert.doesNotMatch(await page.locator(".outcome").innerText(), /killed/);
  }));

test("a run's own address offers the attempt that followed it", () =>
  withPage(browser, mock.origin, {}, async (page) => {
    const runs = [{ ...run, container_id: "c1", started_at: "2026-03-01T10:00:00Z", tasks: [task("same")] }];
    await playRuns(page, runs);
    await page.goto(`${mock.origin}/#/run/c1`);
    await shows(page.locator(".outcome"), "Running");
    runs[0].ended_at = "2026-03-01T10:01:00Z";
    runs.unshift({ ...run, container_id: "c2", started_at: "2026-03-01T10:01:05Z", tasks: [task("same")] });
    await page.getByRole("link", { name: "Open the newer attempt" }).click();
    await page.waitForURL(/run\/c2/);
  }));
