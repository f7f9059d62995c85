// The page against a mock of a large cluster and a large log. Timings are printed, never asserted.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";

import { download, launch, panel, press, shows, withPage } from "./browser.js";
import { GAPS, LINE_BYTES, line, startMock } from "./mock.js";

const LAST_LINE = 2 ** 30 / LINE_BYTES - 1;
let browser, mock;

before(async () => ([browser, mock] = [await launch(), await startMock()]));
after(() => (mock.stop(), browser.close()));

/** Gives a function that runs a step, and prints the CPU time of the page's main thread and its heap. */
async function meter(t, page) {
  const session = await page.context().newCDPSession(page);
  await session.send("Performance.enable", { timeDomain: "threadTicks" });
  const read = async () => Object.fromEntries((await session.send("Performance.getMetrics")).metrics.map(({ name, value }) => [name, value]));
  return async (name, step) => {
    const earlier = await read();
    await step();
    const later = await read();
    t.diagnostic(`${name}: ${Math.round(1000 * (later.TaskDuration - earlier.TaskDuration))} ms of CPU, heap ${Math.round(later.JSHeapUsedSize / 2 ** 20)} MiB`);
  };
}

test("the heat map holds 10,000 agents and works by keyboard", (t) =>
  withPage(browser, mock.origin, {}, async (page) => {
    await page.goto(`${mock.origin}/#/nowhere`);
    await shows(page, "No such page");
    const [measure, agents] = [await meter(t, page), panel(page, "Agents")];
    await measure("open the cluster", async () => {
      await page.goto(`${mock.origin}/#/`);
      await shows(agents, "10,000");
    });
    await measure("recolour", () => press(agents, "Memory"));
    const shares = (await agents.locator(".ranked li > span:not(.bar)").allTextContents()).map(parseFloat);
    assert.ok(shares.length === 5 && shares.every((share) => share > 90), `the busiest are listed: ${shares}`);
    await agents.getByRole("application").press("End");
    await shows(agents, "host-09999");
    assert.ok((await page.locator("*").count()) < 500);

    await agents.getByRole("searchbox").fill("rack:r101");
    await agents.getByText("40", { exact: true }).waitFor();
    for (const key of ["Home", "ArrowRight"]) await agents.getByRole("application").press(key);
    await shows(agents, "host-04041 · not reporting");
    await page.keyboard.press("Enter");
    await page.waitForURL(/#\/agent\/S4041$/);
  }));

test("a log of 1 GiB is shown through a bounded window that skips and repeats no line", (t) =>
  withPage(browser, mock.origin, {}, async (page) => {
    await page.goto(`${mock.origin}/#/nowhere`);
    await shows(page, "No such page");
    const [measure, lines] = [await meter(t, page), page.locator(".lines > div:not(.gap)")];
    const numbers = async () => (await lines.allTextContents()).map((text) => Number(text.split(" ")[1]));
    const assertUnbroken = async () => {
      const texts = await lines.allTextContents();
      const first = Number(texts[0].split(" ")[1]);
      assert.deepEqual(texts, texts.map((_, index) => line(first + index)));
      assert.ok(texts.length <= 3000);
    };
    const step = async (label) => {
      const earlier = (await numbers()).join();
      await press(page, label);
      while ((await numbers()).join() === earlier) await page.waitForTimeout(50);
    };
    await measure("open the log", async () => {
      await page.goto(`${mock.origin}/#/run/big`);
      await shows(page, "End of stdout");
    });
    assert.deepEqual((await numbers()).slice(-11, -9), [LAST_LINE - 20, LAST_LINE - 9]);
    await shows(page, "1.25 KiB of output is missing here: rotated away");

    await measure("load earlier", () => step("Load earlier"));
    for (let times = 0; times < 3; times++) await step("Load earlier");
    await assertUnbroken();

    const found = GAPS[0].length / LINE_BYTES + 1500;
    await panel(page, "Output").getByRole("searchbox").fill(`line ${found}`);
    await page.locator(".found-lines button").click();
    assert.equal(await page.locator(".found").textContent(), line(found));
    await step("Load earlier");
    await shows(page, "256 MiB of output is missing here: it has passed retention");
    await step("Load later");
    await assertUnbroken();
  }));

test("a download shows its gaps in its name and in its text", () =>
  withPage(browser, mock.origin, { expected: /409/ }, async (page) => {
    await page.goto(`${mock.origin}/#/run/big?file=stderr`);
    const { name, path } = await download(page);
    assert.equal(name, "big.stderr.with-gaps.log");
    const marker = "[sidelight] 128 B of output is missing here: rotated away before it was read";
    assert.equal(readFileSync(path, "utf8"), `${line(0)}\n\n${marker}\n${line(2)}\n`);
    await shows(page, "It has 1 gap");
  }));
