// Runs the `sidelight` binary in a folder of its own.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";

const sidelight = process.env.SIDELIGHT ?? assert.fail("set SIDELIGHT to the binary's path");
const cwd = mkdtempSync(join(tmpdir(), "sidelight-page-"));
const started = [];

export const makeToken = (name, ...flags) => execFileSync(sidelight, ["token", name, "--tokens", "tokens.toml", ...flags], { cwd, encoding: "utf8" }).trim();

export function start(...args) {
  started.push(spawn(sidelight, [...args, "--log-level", "error"], { cwd, stdio: ["ignore", "pipe", "inherit"] }));
  return started.at(-1);
}

/** Gives the addresses of its aggregator and its master. */
export function startDemo(...flags) {
  const demo = start("demo", "--listen", "127.0.0.1:0", ...flags);
  return new Promise((resolve, reject) => {
    let greeting = "";
    demo.on("exit", () => reject(new Error("the demo stopped")));
    demo.stdout.on("data", (data) => (greeting += data).includes("Ctrl-C") && resolve(greeting.match(/http:\/\/[\d.]+:\d+/g)));
  });
}

export async function freeAddress() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await once(server.close(), "close");
  return `127.0.0.1:${port}`;
}

export async function stopAll() {
  for (const daemon of started.reverse()) {
    if (daemon.kill("SIGCONT") && daemon.kill()) await once(daemon, "exit");
  }
  rmSync(cwd, { recursive: true });
}
