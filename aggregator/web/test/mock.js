// A mock of the API at a size that the demo cannot reach: 10,000 agents, and a log of 1 GiB with gaps.
// It serves the page from its source.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { pipeline } from "node:stream/promises";

const AGENTS = 10_000;
const GIB = 2 ** 30;
export const LINE_BYTES = 128;
const CHUNK_BYTES = 1 << 19;
/** The first quarter has expired, and ten lines near the end were rotated away. */
export const GAPS = [
  { offset: 0, length: GIB / 4, reason: "EXPIRED" },
  { offset: GIB - 20 * LINE_BYTES, length: 10 * LINE_BYTES, reason: "ROTATED" },
];
const FILES = { stdout: { size: GIB, gaps: GAPS }, stderr: { size: 3 * LINE_BYTES, gaps: [{ offset: LINE_BYTES, length: LINE_BYTES, reason: "ROTATED" }] } };

export const coverage = { agents_expected: AGENTS, agents_reporting: AGENTS - 100, containers_running: 99_000, containers_measured: 99_000 };
const amounts = (capacity, share) => ({ capacity, allocated: capacity * Math.min(1, share + 0.2), used: capacity * share });
const resources = (count, share) => ({ cpu: amounts(32 * count, share), memory: amounts(128 * GIB * count, share) });
const agents = Array.from({ length: AGENTS }, (_, index) => ({
  agent_id: `S${index}`, hostname: `host-${String(index).padStart(5, "0")}`, attributes: { rack: `r${Math.floor(index / 40)}` },
  reporting: index < 4000 || index >= 4100, active: true, containers: 10,
  ...resources(1, 0.3 + 0.25 * Math.sin(index / 700) + ((index * index * 7919) % 1009) / 2500),
}));
export const run = {
  container_id: "big", framework_id: "f", framework_name: "mock", executor_id: "big", agent_id: "S0", hostname: "host-00000",
  started_at: "2026-01-01T00:00:00Z", tasks: [], cpu_accuracy: "UNMEASURED",
};

const ANSWERS = {
  cluster(query) {
    const start = Number(query.get("page_token"));
    const end = start + Math.min(5000, Number(query.get("page_size")));
    return { ...resources(AGENTS, 0.5), coverage, agents: agents.slice(start, end), next_page_token: end < AGENTS ? String(end) : "" };
  },
  usage: () => ({ rows: [], coverage, row_count: 0, next_page_token: "" }),
  runs: () => ({ runs: [run], totals: { runs: 1 }, crash_loops: [], causes: [], groups: [], groups_left_out: 0, next_page_token: "" }),
  history: () => ({ series: [], step_seconds: 60, warnings: [] }),
  forecast: () => ({ points: [], note: "There is no history to go by." }),
  advice: () => ({ sizes: [], instances: [], declined: [] }),
  diagnosis: () => ({ findings: [], findings_left_out: 0 }),
  bottlenecks: () => ({ bottlenecks: [], summary: "Nothing shows that it was held back.", missing: [] }),
  /** Finds only `line N`. */
  "output/search"(query) {
    const number = Number(/\d+/.exec(query.get("pattern")));
    const match = { source: run, offset: String(number * LINE_BYTES), time: run.started_at, line: line(number), highlights: [{ start: 0, end: 4 }] };
    return { matches: [match], not_searched: [], next_page_token: "" };
  },
};

export const line = (number) => `line ${number} `.padEnd(LINE_BYTES - 1, ".");

function bytesBetween(offset, end) {
  const first = Math.floor(offset / LINE_BYTES);
  const text = Array.from({ length: Math.ceil(end / LINE_BYTES) - first }, (_, index) => `${line(first + index)}\n`).join("");
  return Buffer.from(text).subarray(offset % LINE_BYTES, end - first * LINE_BYTES);
}

function* read(query) {
  const { size, gaps } = FILES[query.get("file")];
  let offset = query.has("tail_bytes") ? Math.max(0, size - query.get("tail_bytes")) : Number(query.get("offset"));
  yield { start: { offset: String(offset), size: String(size), source: { shared: false } } };
  while (offset < size) {
    const gap = gaps.find((gap) => gap.offset + gap.length > offset);
    const isGap = gap?.offset <= offset;
    const end = isGap ? gap.offset + gap.length : Math.min(offset + CHUNK_BYTES, gap?.offset ?? size);
    yield isGap
      ? { gap: { offset: String(offset), length: String(end - offset), reason: gap.reason } }
      : { data: { offset: String(offset), data: bytesBetween(offset, end).toString("base64") } };
    offset = end;
  }
  yield { end: { offset: String(size), reason: "RUN_ENDED" } };
}

async function answer(request, response) {
  const { pathname, searchParams } = new URL(request.url, "http://mock");
  const route = pathname.replace("/v1/", "");
  if (route === "output/read") {
    const frames = Readable.from(read(searchParams), { highWaterMark: 1 }).map((event) => `data: ${JSON.stringify(event)}\n\n`, { highWaterMark: 1 });
    return pipeline(frames, response).catch(() => "the page has read enough");
  }
  if (route === "output") return response.writeHead(409).end(JSON.stringify({ error: { code: "DATA_LOSS", message: "the output has a gap" } }));
  if (ANSWERS[route]) return response.end(JSON.stringify(ANSWERS[route](searchParams)));
  if (pathname === "/ui/settings.json") return response.end("{}");
  const file = pathname === "/" ? "index.html" : pathname.replace("/ui/", "");
  const type = { html: "text/html", css: "text/css", js: "text/javascript", svg: "image/svg+xml" }[file.split(".").pop()];
  const content = await readFile(new URL(`../src/${file}`, import.meta.url));
  response.writeHead(200, { "content-type": type }).end(content);
}

export async function startMock() {
  const server = createServer(answer).listen(0, "127.0.0.1");
  await once(server, "listening");
  return { origin: `http://127.0.0.1:${server.address().port}`, stop: () => server.close().closeAllConnections() };
}
