// Starts Chromium, and opens pages that fail their test on any error or outside request.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";

import { chromium } from "playwright-core";

const PATIENCE_MS = 120_000;

export function launch() {
  const executablePath = process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  const args = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"];
  return chromium.launch({ executablePath, args });
}

/** `expected` matches the console errors that the test brings about, such as the browser's note of a 401. */
export async function withPage(browser, origin, { expected, ...options }, use) {
  const context = await browser.newContext({ viewport: { width: 1360, height: 900 }, ...options });
  const page = await context.newPage();
  const problems = [];
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("console", (message) => message.type() === "error" && !expected?.test(message.text()) && problems.push(`${message.text()} ${message.location().url}`));
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== origin || request.url().includes("sdl_")) problems.push(`a request for ${request.url()}`);
  });
  try {
    await use(page);
  } finally {
    await context.close();
    assert.deepEqual(problems, []);
  }
}

export const panel = (page, name) => page.getByRole("region", { name, exact: true });

export const shows = (scope, text) => scope.getByText(text).first().waitFor();

export const press = (scope, name) => scope.getByRole("button", { name, exact: true }).click();

/** Clicks Download, and gives the browser's download once it is whole. */
export async function download(page) {
  const [file] = await Promise.all([page.waitForEvent("download"), press(page, "Download")]);
  return { name: file.suggestedFilename(), path: await file.path() };
}

export async function find(page, words) {
  await page.getByLabel("Find anything").fill(words);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: words }).waitFor();
}
