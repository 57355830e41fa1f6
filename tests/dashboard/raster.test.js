import assert from "node:assert/strict";
import { test } from "node:test";
import { BlockCache } from "../../dashboards/web/blocks.js";
import { computeTicks } from "../../dashboards/web/chart.js";
import { containsPoint, encodeRuns, fillPolygon, fillRuns, fillStroke } from "../../dashboards/web/raster.js";
import { decodeArrays } from "../../dashboards/web/transport.js";

const shape = [6, 5, 4];
const axial = { across: 0, down: 1, through: 2 };
const sagittal = { across: 1, down: 2, through: 0 };
const toPoints = (text) => text.split(" ").map((pair) => pair.split(",").map(Number));

test("runs round-trip, including one that ends the volume", () => {
  const runs = [0, 2, 50, 1, 117, 3];
  assert.deepEqual(encodeRuns(fillRuns(new Uint8Array(120), runs)), runs);
});

test("a concave polygon excludes its notch", () => {
  const polygon = toPoints("0,0 4,0 4,4 2,1 0,4");
  const results = toPoints("2,0.5 2,3 3.8,3 5,1").map(([x, y]) => containsPoint(polygon, x, y));
  assert.deepEqual(results, [true, false, true, false]);
});

test("a lasso past the image's edge does not wrap to other rows or slices", () => {
  const mask = new Uint8Array(120);
  fillPolygon(mask, { shape, plane: axial, index: 1 }, toPoints("4,-3 9,-3 9,2 4,2"), 1);
  assert.deepEqual(encodeRuns(mask), [34, 2, 40, 2]);
});

test("a fast stroke in another plane leaves no gap", () => {
  const mask = new Uint8Array(120);
  fillStroke(mask, { shape, plane: sagittal, index: 2 }, [0.5, 1.5], [4.5, 1.5], [0.5, 0.5], 1);
  assert.deepEqual(encodeRuns(mask), [32, 1, 38, 1, 44, 1, 50, 1, 56, 1]);
});

test("one block serves every slice of a frame, and another every frame of a slice", async () => {
  const requests = [];
  const sendRequest = async (_, { axis, index }) => {
    requests.push([axis, index]);
    const isInBlock = (value) => [value % 6, 0, 0, Math.floor(value / 120)][axis] === index;
    return Uint16Array.from({ length: 360 }, (_, value) => value).filter(isInBlock);
  };
  const cache = new BlockCache({ sendRequest }, { shape, frame_count: 3 }, () => {});
  const readPixel = async (index, frame, isFrameChanging) => {
    cache.getPixels("corrected", { plane: sagittal, index }, frame, isFrameChanging);
    await new Promise(setImmediate);
    const pixels = cache.getPixels("corrected", { plane: sagittal, index }, frame, isFrameChanging);
    return pixels.values[pixels.offset + 3 * pixels.across + 2 * pixels.down];
  };
  for (const index of [0, 5, 2]) assert.equal(await readPixel(index, 1, false), index + 18 + 60 + 120);
  for (const frame of [0, 2]) assert.equal(await readPixel(2, frame, true), 2 + 18 + 60 + 120 * frame);
  assert.deepEqual(requests, toPoints("3,1 0,2"));
});

test("an array is decoded from an unaligned buffer", () => {
  const buffer = new DataView(new Uint8Array([9, 1, 0, 2, 0]).buffer, 1);
  assert.deepEqual(decodeArrays({ a: [{ buffer: 0, dtype: "uint16" }] }, [buffer]), {
    a: [Uint16Array.of(1, 2)],
  });
});

test("ticks are round numbers within the range", () => {
  assert.deepEqual(computeTicks(-0.02, 0.35, 4), [0, 0.1, 0.2, 0.3]);
});
