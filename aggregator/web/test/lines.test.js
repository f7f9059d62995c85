import assert from "node:assert/strict";
import { test } from "node:test";

import { Cutter } from "../src/output/lines.js";

function cut(bytes, chunkBytes) {
  const [cutter, lines] = [new Cutter(), []];
  for (let offset = 0; offset < bytes.length; offset += chunkBytes) {
    lines.push(...cutter.take({ data: { offset: String(offset), data: bytes.subarray(offset, offset + chunkBytes).toString("base64") } }));
  }
  return [...lines, ...cutter.take({ end: { reason: "RUN_ENDED" } })];
}

test("lines are the same wherever their bytes were cut", () => {
  const bytes = Buffer.from("h€llo\r\n\n\x1b[31mred\x1b[0m\x00\nno newline");
  for (let chunkBytes = 1; chunkBytes <= bytes.length; chunkBytes++) {
    assert.deepEqual(cut(bytes, chunkBytes).map(({ offset, text }) => [offset, text]), [[0, "h€llo"], [9, ""], [10, "red␀"], [24, "no newline"]]);
  }
});

test("an endless line comes in pieces that split no character", () => {
  const text = "€".repeat(20_000);
  const pieces = cut(Buffer.from(text), 1000);
  assert.equal(pieces.length, 4);
  assert.equal(pieces.map((piece) => piece.text).join(""), text);
});

test("a line that is redrawn shows its last state, however long it went on", () => {
  const bytes = Buffer.from(`${Array.from({ length: 5000 }, (_, step) => `\rstep ${step}`).join("")}\r\nnext\n`);
  assert.deepEqual(cut(bytes, 999).filter((line) => !line.isRedrawn).map((line) => line.text), ["step 4999", "next"]);
});
