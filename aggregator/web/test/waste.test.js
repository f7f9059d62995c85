// The page takes waste and percentages from the aggregator, which knows what is measured.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";

import { launch, panel, shows, withPage } from "./browser.js";
import { coverage, startMock } from "./mock.js";

let browser, mock;

before(async () => ([browser, mock] = [await launch(), await startMock()]));
after(() => (mock.stop(), browser.close()));

test("an unmeasured allocation is marked, and is not ranked as waste", () =>
  withPage(browser, mock.origin, {}, async (page) => {
    const row = (name, cpu) => ({ key: { framework_id: name }, name, containers: 2, cpu });
    const rows = [
      row("busy", { used: 0.8, allocated: 6, waste: 0.2, unmeasured_allocated: 5 }),
      row("lazy", { used: 0.1, allocated: 1, waste: 0.9, unmeasured_allocated: 0 }),
    ];
    await page.route("**/v1/usage?*", (route) => route.fulfill({ json: { rows, coverage, row_count: 2, next_page_token: "" } }));
    await page.goto(`${mock.origin}/#/?framework-sort=cpu_waste`);
    const frameworks = panel(page, "Frameworks");
    await shows(frameworks, "busy");
    assert.deepEqual(await frameworks.locator("tbody a").allTextContents(), ["lazy", "busy"]);
    assert.match(await frameworks.locator("tbody tr").last().locator("td").nth(1).innerText(), /^0\.20* cores\s+5(\.0+)? cores unmeasured$/);
  }));
