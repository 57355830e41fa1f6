// One slice as pixels and outlines, in voxel coordinates.

import { createIndexer, getStrides } from "./raster.js";

/** @import { Pixels } from "./blocks.js" */
/** @import { Layer } from "./messages.js" */
/** @import { Slice } from "./raster.js" */
/** @import { View } from "./view.js" */

const EXCLUDED_INDEX = 255;
const UNSELECTED_BRIGHTNESS = 0.3;
const GAMMA = 0.7; // keeps tissue visible when vessels set the white
const GREY_LEVELS = Uint8Array.from({ length: 1024 }, (_, step) => 255 * (step / 1023) ** GAMMA);

/**
 * The anatomy in grey with `layer` over it, one pixel for each voxel.
 * @type {(view: View, slice: Slice, pixels: Pixels, layer: Layer | null, opacity: number) => ImageData}
 */
export function composeImage(view, slice, { values, offset, across, down }, layer, opacity) {
  const image = new ImageData(slice.shape[slice.plane.across], slice.shape[slice.plane.down]);
  const { data, width, height } = image;
  const [black, gain] = [view.level - view.width / 2, 1023 / view.width];
  for (let row = 0, byte = 0; row < height; row++) {
    for (let column = 0; column < width; column++, byte += 4) {
      const step = (values[offset + column * across + row * down] - black) * gain;
      data[byte] =
        data[byte + 1] =
        data[byte + 2] =
          GREY_LEVELS[step < 0 ? 0 : step > 1023 ? 1023 : step | 0];
      data[byte + 3] = 255;
    }
  }
  if (layer) {
    visitLayer(layer, slice, (column, row, index) => {
      if (index === EXCLUDED_INDEX) return;
      for (let channel = 0, byte = 4 * (row * width + column); channel < 3; channel++, byte++) {
        data[byte] += opacity * (layer.palette[3 * index + channel] - data[byte]);
      }
    });
  }
  const { selection } = view;
  if (selection) {
    const getIndex = createIndexer(slice);
    for (let pixel = 0; pixel < width * height; pixel++) {
      if (selection[getIndex(pixel % width, Math.floor(pixel / width))]) continue;
      for (let byte = 4 * pixel; byte < 4 * pixel + 3; byte++) data[byte] *= UNSELECTED_BRIGHTNESS;
    }
  }
  return image;
}

/**
 * Call `visit` for each voxel of `slice` that is not transparent in `layer`.
 * @type {(layer: Layer, slice: Slice, visit: (column: number, row: number, index: number) => void) => void}
 */
function visitLayer({ start, size, indices }, { plane: { across, down, through }, index }, visit) {
  const depth = index - start[through];
  if (depth < 0 || depth >= size[through]) return;
  const strides = getStrides(size);
  for (let row = 0; row < size[down]; row++) {
    for (let column = 0; column < size[across]; column++) {
      const value = indices[depth * strides[through] + row * strides[down] + column * strides[across]];
      if (value) visit(start[across] + column, start[down] + row, value);
    }
  }
}

/**
 * A diagonal through each excluded voxel.
 * @type {(layer: Layer, slice: Slice) => Path2D}
 */
export function traceExcluded(layer, slice) {
  const path = new Path2D();
  visitLayer(layer, slice, (column, row, index) => {
    if (index !== EXCLUDED_INDEX) return;
    path.moveTo(column, row + 1);
    path.lineTo(column + 1, row);
  });
  return path;
}

/**
 * The voxel edges on the border of `mask`.
 * @type {(mask: Uint8Array, slice: Slice) => Path2D}
 */
export function traceBorder(mask, slice) {
  const path = new Path2D();
  const getIndex = createIndexer(slice);
  const [width, height] = [slice.shape[slice.plane.across], slice.shape[slice.plane.down]];
  const above = new Uint8Array(width + 1);
  for (let row = 0; row <= height; row++) {
    for (let column = 0, left = 0; column <= width; column++) {
      const value = row < height && column < width ? mask[getIndex(column, row)] : 0;
      if (value !== left) {
        path.moveTo(column, row);
        path.lineTo(column, row + 1);
      }
      if (value !== above[column]) {
        path.moveTo(column, row);
        path.lineTo(column + 1, row);
      }
      left = above[column] = value;
    }
  }
  return path;
}
