// The page as the binary serves it, against `sidelight demo --tokens`.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";

import { download, find, launch, panel, press, shows, withPage } from "./browser.js";
import { makeToken, startDemo, stopAll } from "./daemons.js";
import { register } from "./scheduler.js";

const tokens = {
  full: makeToken("full", "--rights", "usage,output"),
  limited: makeToken("limited", "--rights", "usage", "--only-role", "analytics"),
  outputOnly: makeToken("output-only", "--rights", "output"),
};
let browser, origin, master;

before(async () => {
  [origin, master] = await startDemo("--tokens", "tokens.toml");
  browser = await launch();
});

after(async () => {
  await browser?.close();
  await stopAll();
});

/** Gives a function that launches a task of a new framework, which lasts as long as the test. */
function scheduler(t, name) {
  const running = new AbortController();
  t.after(() => running.abort());
  return register(master, name, running.signal);
}

const api = async (route) => (await fetch(`${origin}/v1/${route}`, { headers: { authorization: `Bearer ${tokens.full}` } })).json();

async function signIn(page, token) {
  await page.getByLabel("Token").fill(token);
  await page.keyboard.press("Enter");
}

function signedIn(use, { token = tokens.full, ...options } = {}) {
  return withPage(browser, origin, options, async (page) => {
    await page.addInitScript((token) => sessionStorage.setItem("sidelight-token", token), token);
    await page.goto(origin);
    await use(page);
  });
}

const follow = (page, region, name) => panel(page, region).getByRole("link", { name }).first().click();

test("a token signs in, a wrong one is told so, and signing out forgets it", () =>
  withPage(browser, origin, { expected: /401/ }, async (page) => {
    await page.goto(`${origin}/#/?range=24h`);
    await signIn(page, "sdl_wrong");
    await shows(page, "That token is not known");
    await signIn(page, tokens.full);
    await shows(panel(page, "Coverage"), "3 of 3 agents reporting");
    assert.equal(page.url(), `${origin}/#/?range=24h`);
    await press(page, "Sign out");
    await page.getByLabel("Token").waitFor();
    assert.deepEqual(await page.evaluate(() => [sessionStorage.length, localStorage.length]), [0, 0]);
  }));

test("three clicks lead from the cluster to a task's live output, which has its own address", () =>
  signedIn(async (page) => {
    await follow(page, "Frameworks", "marathon");
    await follow(page, "Apps", "/shop/web");
    await page.getByRole("heading", { name: "/shop/web" }).waitFor();
    await follow(page, "Tasks", "shop_web.");
    await shows(panel(page, "Output"), "GET /products/");
    const lines = await page.locator(".lines > div").count();
    await page.locator(".lines > div").nth(lines + 2).waitFor();

    await panel(page, "Output").getByRole("searchbox").fill("LISTENING");
    await shows(page, "1 matching line in all of the archived stdout");
    await page.reload();
    await page.getByRole("button", { name: "listening on port 8080" }).click();
    await page.getByRole("button", { name: "Follow", pressed: false }).waitFor();
    assert.match(readFileSync((await download(page)).path, "utf8"), /^listening on port 8080\nGET /);
  }));

test("an app has labelled history with a hole, a forecast band, values by keyboard, and advice", () =>
  signedIn(async (page) => {
    await shows(page, "history is made up before");
    await follow(page, "Frameworks", "marathon");
    await follow(page, "Apps", "/shop/search");
    await page.getByRole("heading", { name: "/shop/search" }).waitFor();
    await press(page, "24h");
    const chart = panel(page, "CPU over time");
    for (const words of ["No data", "80% band", "Made up"]) await shows(chart, words);
    assert.equal((await chart.locator(".used-line").getAttribute("d")).match(/M/g).length, 2, "the line breaks at the hole");
    await chart.getByRole("application").press("Home");
    assert.match(await chart.locator(".tip").textContent(), /made up.*Used 0\.0\d+ cores.*Allocated 2 cores/);
    await shows(panel(page, "Advice"), /Frees 1\.9\d* cores/);
  }));

test("tasks can be searched and sorted, and a crash loop's attempts stand side by side", () =>
  signedIn(async (page) => {
    await follow(page, "Frameworks", "marathon");
    const tasks = panel(page, "Tasks");
    await press(tasks, "CPU waste");
    await shows(tasks.locator("tbody tr").first(), "shop_search.");
    await tasks.getByRole("searchbox").fill("chatty");
    await tasks.locator("tbody tr").nth(1).waitFor({ state: "detached" });
    await shows(tasks, "tools_chatty.");

    await page.getByLabel("Breadcrumb").getByRole("link", { name: "Cluster" }).click();
    await follow(page, "Frameworks", "batch");
    await press(page, "Ended");
    await page.getByRole("searchbox", { name: "Task id starts with" }).fill("import-");
    await shows(page, "Crash loop.");
    await follow(page, "Runs", "import-");
    await panel(page, "Attempts").getByText("Failed", { exact: true }).nth(1).waitFor();
    await shows(page.locator(".outcome"), "exited with code 1");
    await shows(page.locator(".log"), "fatal: cannot reach the database");
    await shows(page, "End of stderr");
  }));

test("names, labels and output that are HTML stay text", async (t) => {
  const html = (where) => `<img src=x onerror=alert(1)><b id="injected">${where} & ?#%`;
  const output = `${html("output")}</div><script>alert(1)</script>`;
  const task = { framework: html("framework"), id: html("id"), name: html("name"), labels: [{ key: "note", value: html("label") }] };
  await (await scheduler(t, task.framework))({ ...task, command: `echo '${output}'; sleep 600` });
  await signedIn(async (page) => {
    const isText = async () => assert.equal(await page.locator("#injected, main img, main script").count(), 0);
    await shows(page, task.framework);
    await isText();
    await follow(page, "Frameworks", task.framework);
    await shows(panel(page, "Apps"), task.name);
    await isText();
    await follow(page, "Tasks", task.id);
    await page.getByRole("searchbox", { name: "Search" }).fill("<script>");
    await shows(page, "1 matching line");
    for (const text of [html("label"), task.name]) await shows(panel(page, "Summary"), text);
    await shows(page.locator(".log"), output);
    assert.equal(await page.title(), `${task.id} · Sidelight`);
    await isText();
    await find(page, "injected");
    await shows(panel(page, "Names and ids"), task.id);
    await shows(page.locator(".matches"), "output & ?#%");
    await isText();
  });
});

test("the first screen has failures by cause, and leads to a failed run", () =>
  signedIn(async (page) => {
    const failures = panel(page, "Recent failures");
    await shows(failures, /Exit code: \d+/);
    const { y, height } = await failures.boundingBox();
    assert.ok(y + height < page.viewportSize().height);
    await failures.getByRole("link", { name: "Out of memory: 1" }).click();
    await follow(page, "Failed runs", "made-up-export");
    await shows(page.locator(".outcome"), "Out of memory");
    await shows(panel(page, "Summary"), "only sampled");
  }));

test("the keyboard finds an ended task, whose view says why it was slow", () =>
  signedIn(async (page) => {
    await shows(page, "marathon");
    await page.keyboard.press("/");
    await page.keyboard.type("made-up-thumbnails\n");
    await shows(panel(page, "Names and ids"), "Finished");
    for (const key of ["Tab", "Enter"]) await page.keyboard.press(key);
    await shows(panel(page, "What slowed it"), "held it back in 80% of quota periods");
    for (const [words, kind] of [["CHECKOUT", "App"], ["marat", "Framework"], ["agent-2", "Agent"]]) {
      await find(page, words);
      await panel(page, "Names and ids").getByText(kind, { exact: true }).first().waitFor();
    }
  }));

test("a failed task of an idle framework is found, and a search leads to a match far into its line", async (t) => {
  const command = "seq 300; printf '%09000d' 0; printf ' néedle '; printf '%030000d\\n' 0; seq 300; printf '10%%\\r55%%\\r100%% done\\n'; exit 3";
  await (await scheduler(t, "idle"))({ id: "nightly-7f3a", command });
  while (!(await api("result?task=nightly-7f3a")).complete) await new Promise((resolve) => setTimeout(resolve, 200));
  await signedIn(async (page) => {
    await find(page, "nightly-7f3a");
    await shows(panel(page, "Names and ids"), "Failed");
    await find(page, "néedle");
    await shows(panel(page, "Output"), "1 line of 1 run in the last 24 hours");
    assert.equal(await page.locator(".bars i").count(), 1);
    await page.locator(".matches a").click();
    const mark = page.locator(".log mark");
    assert.equal(await mark.textContent(), "néedle");
    const [found, log] = [await mark.boundingBox(), await page.locator(".log").boundingBox()];
    assert.ok(found.y >= log.y && found.y + found.height <= log.y + log.height, "it is in view");
    assert.equal(await page.locator(".lines > div").last().textContent(), "100% done");
  });
});

test("output is counted over every period that the page offers", () =>
  signedIn(async (page) => {
    for (const since of ["1h", "12h", "24h", "7d", "all"]) {
      await page.goto(`${origin}/#/cost`);
      await page.goto(`${origin}/#/find?q=cannot+reach&since=${since}`);
      await shows(panel(page, "Output"), /\d+ lines? of \d+ runs? in/);
    }
  }));

test("a task that restarts takes away nothing, and offers its newer attempt", async (t) => {
  const launchTask = await scheduler(t, "retrying");
  const framework = await launchTask({ id: "retried", command: "echo the first try >&2; exit 1" });
  const address = `${origin}/#/framework/${framework}/task/retried`;
  await api("result?task=retried");
  await signedIn(async (page) => {
    await page.goto(address);
    await shows(page.locator(".log"), "the first try");
    await launchTask({ id: "retried", command: "echo the second try >&2; sleep 600" });
    await shows(page, "A newer attempt began");
    await shows(panel(page, "Attempts"), "Attempt 2");
    assert.match(await page.locator(".log").textContent(), /the first try/);
    assert.match(readFileSync((await download(page)).path, "utf8"), /the first try/);
    await press(page, "stderr");
    await page.getByRole("link", { name: "Open the newer attempt" }).click();
    await shows(page.locator(".log"), "the second try");
  });
  await signedIn(async (page) => {
    await page.goto(`${address}?file=stderr&at=99999&search=try`);
    await shows(page.locator(".log"), "the second try");
    await shows(page, "1 matching line in all");
    await shows(page.locator(".found-lines"), "the second");
  }, { token: tokens.outputOnly, expected: /403/ });
});

test("a zoom keeps the forecast, and Back undoes it", () =>
  signedIn(async (page) => {
    const chart = panel(page, "CPU over time");
    await shows(chart, "80% band");
    for (const key of ["End", "Enter"]) await chart.getByRole("application").press(key);
    await page.waitForURL(/range=\d+-\d+/);
    await page.reload();
    await shows(chart, "80% band");
    await chart.evaluate((element) => (element.dataset.mark = "the same view"));
    await page.goBack();
    await page.getByRole("button", { name: "6h", pressed: true }).waitFor();
    assert.equal(await chart.getAttribute("data-mark"), "the same view");
  }));

test("apps and agents are ranked across the cluster, and teams have costs", () =>
  signedIn(async (page) => {
    const open = (name) => page.getByLabel("Sections").getByRole("link", { name }).click();
    await open("Apps");
    await press(page, "Memory waste");
    await shows(panel(page, "Apps").locator("tbody tr").first(), "/shop/search");
    await open("Agents");
    await press(page, "Memory waste");
    await shows(panel(page, "Agents").locator("tbody tr").first(), "agent-2");
    await open("Cost");
    await shows(panel(page, "Costs"), /^EUR, from/);
    await shows(panel(page, "Costs").locator("tbody tr").first(), "shop");
  }));

test("another tenant's link is not shown as zeros", async () => {
  const { framework_id } = (await api("runs?framework=marathon&page_size=1")).runs[0];
  await signedIn(async (page) => {
    await page.goto(`${origin}/#/framework/${framework_id}`);
    await shows(page, "your token may not see it");
    assert.doesNotMatch(await page.locator("main").innerText(), /0 cores/);
  }, { token: tokens.limited, expected: /403/ });
});

test("a limited token without the right to output still shows its own framework's usage", () =>
  signedIn(async (page) => {
    await page.getByRole("heading", { name: "Your frameworks" }).waitFor();
    await shows(panel(page, "Frameworks"), "batch");
    assert.equal(await page.getByText("marathon").count(), 0);
    await follow(page, "Frameworks", "batch");
    await follow(page, "Runs", "report-");
    await panel(page, "Output").locator(".denied").waitFor();
    await shows(panel(page, "Attempts"), "Finished");
  }, { token: tokens.limited, expected: /403/ }));

test("a lost connection is told, and the page recovers by itself", () =>
  signedIn(async (page) => {
    await shows(page, "marathon");
    await page.context().setOffline(true);
    await shows(page, "The aggregator cannot be reached");
    await shows(page, "marathon");
    await page.context().setOffline(false);
    await page.getByRole("alert").waitFor({ state: "hidden" });
  }, { expected: /ERR_INTERNET_DISCONNECTED/ }));

test("nothing overflows a narrow window", () =>
  signedIn(async (page) => {
    for (const [region, name] of [["Frameworks", "marathon"], ["Tasks", "shop_web."], ["Attempts", "shop_web."]]) {
      await shows(panel(page, region), name);
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360);
      await follow(page, region, name);
    }
    for (const [address, last] of [["failures", ".runs"], ["apps", ".usage"], ["agents", ".usage"], ["cost", ".costs"], ["find?q=shop", ".hits li"], ["find?q=fatal", ".counts"]]) {
      await page.goto(`${origin}/#/${address}`);
      await page.locator(last).first().waitFor();
      assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, address);
    }
  }, { viewport: { width: 360, height: 740 }, colorScheme: "dark" }));
