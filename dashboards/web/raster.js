// Masks as flat arrays with the first voxel axis fastest. Voxel i spans the coordinates i to i + 1.

/** @import { Plane, Runs, Voxel } from "./messages.js" */
/** @typedef {[number, number]} Point */
/** @typedef {{shape: Voxel, plane: Plane, index: number}} Slice */

/** @type {(shape: number[]) => Voxel} */
export const getStrides = (shape) => [1, shape[0], shape[0] * shape[1]];

/** @type {(shape: Voxel, voxel: Voxel) => number} */
export const getFlatIndex = (shape, [i, j, k]) => i + shape[0] * (j + shape[1] * k);

/** @type {(shape: Voxel, index: number) => Voxel} */
export const getVoxel = ([x, y], index) => [index % x, Math.floor(index / x) % y, Math.floor(index / x / y)];

/** @type {(slice: Slice) => (column: number, row: number) => number} */
export function createIndexer({ shape, plane, index }) {
  const strides = getStrides(shape);
  const [offset, across, down] = [index * strides[plane.through], strides[plane.across], strides[plane.down]];
  return (column, row) => offset + column * across + row * down;
}

/** @param {Uint8Array} mask */
export function encodeRuns(mask) {
  const runs = [];
  for (let start = mask.indexOf(1); start >= 0;) {
    const next = mask.indexOf(0, start);
    const stop = next < 0 ? mask.length : next;
    runs.push(start, stop - start);
    start = mask.indexOf(1, stop);
  }
  return runs;
}

/** @type {(mask: Uint8Array, runs: Runs) => Uint8Array} */
export function fillRuns(mask, runs) {
  for (let run = 0; run < runs.length; run += 2) mask.fill(1, runs[run], runs[run] + runs[run + 1]);
  return mask;
}

/**
 * The even-odd rule.
 * @type {(polygon: Point[], x: number, y: number) => boolean}
 */
export function containsPoint(polygon, x, y) {
  let isInside = false;
  let [x0, y0] = polygon[polygon.length - 1];
  for (const [x1, y1] of polygon) {
    if (y0 > y !== y1 > y && x < x0 + ((y - y0) * (x1 - x0)) / (y1 - y0)) isInside = !isInside;
    x0 = x1;
    y0 = y1;
  }
  return isInside;
}

/**
 * Set to `value` the voxels within `margin` of the box around `points` whose centres satisfy `predicate`.
 * @param {Uint8Array} mask
 * @param {Slice} slice
 * @param {Point[]} points
 * @param {Point} margin
 * @param {(x: number, y: number) => boolean} predicate
 * @param {number} value
 */
function fillWhere(mask, slice, points, margin, predicate, value) {
  const getIndex = createIndexer(slice);
  const [[left, right], [top, bottom]] = [slice.plane.across, slice.plane.down].map((axis, dimension) => {
    const coordinates = points.map((point) => point[dimension]);
    const start = Math.floor(Math.min(...coordinates) - margin[dimension]);
    return [Math.max(start, 0), Math.min(Math.max(...coordinates) + margin[dimension], slice.shape[axis])];
  });
  for (let row = top; row < bottom; row++) {
    for (let column = left; column < right; column++) {
      if (predicate(column + 0.5, row + 0.5)) mask[getIndex(column, row)] = value;
    }
  }
}

/** @type {(mask: Uint8Array, slice: Slice, polygon: Point[], value: number) => void} */
export function fillPolygon(mask, slice, polygon, value) {
  fillWhere(mask, slice, polygon, [0, 0], (x, y) => containsPoint(polygon, x, y), value);
}

/**
 * Sweep an ellipse with semi-axes `radii`, in voxels, from `start` to `end`.
 * @type {(mask: Uint8Array, slice: Slice, start: Point, end: Point, radii: Point, value: number) => void}
 */
export function fillStroke(mask, slice, start, end, radii, value) {
  const [dx, dy] = [(end[0] - start[0]) / radii[0], (end[1] - start[1]) / radii[1]];
  /** @type {(x: number, y: number) => boolean} */
  const isCovered = (x, y) => {
    // The voxel under the pointer counts however small the brush is.
    if (Math.abs(x - end[0]) < 0.5 && Math.abs(y - end[1]) < 0.5) return true;
    const [u, v] = [(x - start[0]) / radii[0], (y - start[1]) / radii[1]];
    const along = Math.min(Math.max((u * dx + v * dy) / (dx * dx + dy * dy) || 0, 0), 1);
    return Math.hypot(u - along * dx, v - along * dy) <= 1;
  };
  fillWhere(mask, slice, [start, end], radii, isCovered, value);
}

/**
 * For each axis, the number of voxels of `mask` at each index.
 * @type {(mask: Uint8Array, shape: Voxel) => number[][]}
 */
export function countVoxelsByAxis(mask, shape) {
  const counts = shape.map((length) => new Array(length).fill(0));
  for (let index = mask.indexOf(1); index >= 0; index = mask.indexOf(1, index + 1)) {
    for (const [axis, position] of getVoxel(shape, index).entries()) counts[axis][position]++;
  }
  return counts;
}
