// A canvas that shows one plane of the view.

import { createElement, getPointerPosition, resetCanvas } from "./dom.js";
import { composeImage, traceBorder, traceExcluded } from "./painting.js";

/** @import { Grid, Layer, Variant } from "./messages.js" */
/** @import { Point, Slice } from "./raster.js" */
/** @import { View } from "./view.js" */

export const ROI_COLOURS = ["#f0e442", "#56e0ff", "#5dff9d", "#ff8ad8", "#ffb454", "#b9a4ff"];
const ARTERY_COLOUR = "#ff5a36";

export class Viewport {
  canvas = createElement("canvas");
  /** @type {Point[]} A lasso being drawn. */ lasso = [];
  /** @type {Point | null} */ pointer = null;
  #buffer = createElement("canvas");

  /**
   * @param {View} view
   * @param {object} options
   * @param {number} [options.planeOffset] 0 is the main plane; 1 and 2 are the others.
   * @param {Variant} [options.variant]
   * @param {Layer | null} [options.layer] By default, the view's overlay.
   */
  constructor(view, { planeOffset = 0, variant = "corrected", layer }) {
    this.view = view;
    this.planeOffset = planeOffset;
    this.variant = variant;
    this.layer = layer;
  }

  get camera() {
    return this.view.cameras[this.layer ? "tiles" : "scan"];
  }

  /** @type {(grid: Grid) => Slice} */
  getSlice({ shape, planes }) {
    const plane = planes[(this.view.planeIndex + this.planeOffset) % planes.length];
    return { shape, plane, index: this.view.cursor[plane.through] };
  }

  /**
   * From voxel coordinates in the plane to CSS pixels.
   * @param {Grid} grid
   */
  getTransform(grid) {
    const { across, down, reversed } = this.getSlice(grid).plane;
    const { clientWidth, clientHeight } = this.canvas;
    const { centre, size } = this.camera;
    const [widthMm, heightMm] = [across, down].map((axis) => size[axis] * grid.voxel_mm[axis]);
    const pixelsPerMm = Math.min(clientWidth / widthMm, clientHeight / heightMm);
    const [x, y] = [across, down].map(
      (a) => pixelsPerMm * grid.voxel_mm[a] * (reversed.includes(a) ? -1 : 1),
    );
    return new DOMMatrix([
      x,
      0,
      0,
      y,
      clientWidth / 2 - x * centre[across],
      clientHeight / 2 - y * centre[down],
    ]);
  }

  /** @type {(grid: Grid, event: MouseEvent) => Point} */
  getPoint(grid, event) {
    const position = new DOMPoint(...getPointerPosition(this.canvas, event));
    const { x, y } = position.matrixTransform(this.getTransform(grid).inverse());
    return [x, y];
  }

  /**
   * The brush's semi-axes in voxels: it is round in mm.
   * @type {(grid: Grid) => Point}
   */
  getBrushRadii(grid) {
    const { across, down } = this.getSlice(grid).plane;
    const radiusMm = (this.view.brushDiameter / 2) * Math.min(grid.voxel_mm[across], grid.voxel_mm[down]);
    return [radiusMm / grid.voxel_mm[across], radiusMm / grid.voxel_mm[down]];
  }

  paint() {
    const { view, canvas } = this;
    if (!canvas.clientWidth || !canvas.clientHeight) return;
    const context = resetCanvas(canvas);
    if (!view.grid || !view.blocks) return;
    const [slice, transform] = [this.getSlice(view.grid), this.getTransform(view.grid)];
    const layer = this.layer === undefined ? view.overlay : this.layer;
    const pixels = view.blocks.getPixels(this.variant, slice, view.frame, view.isFrameChanging);
    canvas.dataset.transform = transform.toString(); // lets browser tests address a voxel
    if (pixels) {
      const image = composeImage(view, slice, pixels, layer, this.layer ? 1 : view.opacity);
      Object.assign(this.#buffer, { width: image.width, height: image.height });
      this.#buffer.getContext("2d")?.putImageData(image, 0, 0);
      context.save();
      context.transform(transform.a, 0, 0, transform.d, transform.e, transform.f);
      context.imageSmoothingEnabled = false;
      context.drawImage(this.#buffer, 0, 0);
      context.restore();
    }
    for (const [path, colour, lineWidth] of this.#traceMarks(view.grid, slice, layer)) {
      const transformed = new Path2D();
      transformed.addPath(path, transform);
      Object.assign(context, { strokeStyle: colour, lineWidth, lineCap: "square" }).stroke(transformed);
    }
    const { clientWidth: width, clientHeight: height } = canvas;
    const [left = "", right = "", top = "", bottom = ""] = slice.plane.labels;
    Object.assign(context, { fillStyle: "white", shadowColor: "black", shadowBlur: 3 });
    context.fillText(left, 7, height / 2);
    context.fillText(right, width - 7, height / 2);
    context.fillText(top, width / 2, 8);
    context.fillText(bottom, width / 2, height - 7);
    if (!pixels?.isExact) context.fillText("Loading the frame", width / 2, 24);
  }

  /**
   * Paths with their colours and line widths.
   * @type {(grid: Grid, slice: Slice, layer: Layer | null) => Generator<[Path2D, string, number]>}
   */
  *#traceMarks(grid, slice, layer) {
    const { view } = this;
    const { across, down, through } = slice.plane;
    if (layer && (this.layer || view.opacity)) yield [traceExcluded(layer, slice), "#ffffffb0", 1];
    if (!this.layer) {
      for (const [index, { mask }] of view.rois.entries()) {
        const colour = ROI_COLOURS[index % ROI_COLOURS.length];
        yield [traceBorder(mask, slice), colour, index === view.activeRoiIndex ? 1.75 : 1];
      }
      if (view.artery) yield [traceBorder(view.artery, slice), ARTERY_COLOUR, 1.5];
    }
    if (this.planeOffset && view.plane) {
      const position = view.cursor[view.plane.through] + 0.5;
      const isVertical = view.plane.through === across;
      const line = isVertical ? `M${position} 0V${grid.shape[down]}` : `M0 ${position}H${grid.shape[across]}`;
      yield [new Path2D(line), "#56b4e980", 1];
    }
    if (view.selectedVoxel?.[through] === slice.index) {
      const square = new Path2D(`M${view.selectedVoxel[across]} ${view.selectedVoxel[down]}h1v1h-1z`);
      yield [square, "black", 4];
      yield [square, "white", 2];
    }
    if (this.lasso.length) yield [new Path2D(`M${this.lasso.join(" ")}z`), "white", 1.5];
    if (this.pointer && ["brush", "eraser"].includes(view.tool)) {
      const brush = new Path2D();
      brush.ellipse(...this.pointer, ...this.getBrushRadii(grid), 0, 0, 2 * Math.PI);
      yield [brush, "white", 1];
    }
  }
}
