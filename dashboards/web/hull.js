// The scatter simplex on a canvas: every voxel, turned by dragging where it is 3-D, with a lasso.

import { clamp, createElement, getPointerPosition, resetCanvas, trackDrag } from "./dom.js";
import { containsPoint, getFlatIndex } from "./raster.js";

/** @import { Hull } from "./messages.js" */
/** @import { Point } from "./raster.js" */
/** @import { View } from "./view.js" */

const MAX_DRAWN_POINTS = 15_000; // a lasso still selects the points that are not drawn
const MARGIN_PX = 26; // holds the corners' labels
const RADIANS_PER_PX = 0.01;

export class HullPlot {
  canvas = createElement("canvas", { role: "img", ariaLabel: "Scatter simplex" });
  /** @type {Hull | null} */ #hull = null;
  /** @type {Point[]} */ #lasso = [];
  #yaw = 0.5;
  #pitch = 0.4;
  /** @type {unknown[]} What the canvas was last painted from. */ #paintedInputs = [];

  /**
   * @param {View} view
   * @param {HTMLInputElement} rotateSwitch Where checked, dragging turns a 3-D hull.
   * @param {(count: number | null) => void} onSelect
   */
  constructor(view, rotateSwitch, onSelect) {
    this.view = view;
    this.onSelect = onSelect;
    this.canvas.addEventListener("pointerdown", (event) => {
      if (this.isSolid && rotateSwitch.checked && !event.shiftKey) this.#dragRotation(event);
      else this.#dragLasso(event);
    });
  }

  get isSolid() {
    return (this.#hull?.names.length ?? 0) > 3;
  }

  /**
   * A selection belongs to the hull that it was drawn on, so a new hull clears it.
   * @param {Hull | null} hull
   */
  setHull(hull) {
    this.#hull = hull;
    this.clearSelection();
  }

  clearSelection() {
    this.view.update({ selection: null });
    this.onSelect(null);
  }

  paint() {
    const { view, canvas } = this;
    const hull = this.#hull;
    const { clientWidth, clientHeight } = canvas;
    const inputs = [hull, view.selection, view.selectedVoxel, clientWidth, clientHeight];
    const allInputs = [...inputs, this.#yaw, this.#pitch, this.#lasso.length];
    if (!hull || !clientWidth || allInputs.every((input, index) => input === this.#paintedInputs[index]))
      return;
    this.#paintedInputs = allInputs;
    const [context, project] = [resetCanvas(canvas), this.#createProjection(hull)];
    const step = Math.ceil(hull.voxels.length / MAX_DRAWN_POINTS);
    const size = hull.voxels.length > 4000 ? 2 : 3;
    for (let row = 0; row < hull.voxels.length; row += step) {
      const [x, y] = project(hull.points, row);
      context.globalAlpha = view.selection ? (view.selection[hull.voxels[row]] ? 0.8 : 0.06) : 0.45;
      context.fillStyle = hull.colours[hull.compartments[row]];
      context.fillRect(x - size / 2, y - size / 2, size, size);
    }
    const corners = hull.names.map((_, row) => project(hull.corners, row));
    const edges = corners.flatMap((a, row) => corners.slice(0, row).map((b) => `M${a}L${b}`));
    Object.assign(context, { globalAlpha: 1, strokeStyle: "#8a94a0" }).stroke(new Path2D(edges.join("")));
    context.strokeStyle = "#1f2933";
    for (let row = 0; row < hull.centres.length / 3; row++) {
      context.beginPath();
      context.arc(...project(hull.centres, row), 3.5, 0, 2 * Math.PI);
      context.stroke();
    }
    for (const [row, [x, y]] of corners.entries()) {
      const diamond = new Path2D(`M${x} ${y - 8}l8 8l-8 8l-8 -8z`);
      Object.assign(context, { fillStyle: hull.colours[row] }).fill(diamond);
      context.stroke(diamond);
      context.fillStyle = "#1f2933";
      context.fillText(hull.names[row], x, y + (y > clientHeight / 2 ? 16 : -16));
    }
    if (this.#lasso.length) context.stroke(new Path2D(`M${this.#lasso.join(" ")}z`));
    const { grid, selectedVoxel } = view;
    const row = grid && selectedVoxel ? hull.voxels.indexOf(getFlatIndex(grid.shape, selectedVoxel)) : -1;
    if (row < 0) return;
    const cross = new Path2D(`M${project(hull.points, row)}m-9 0h18m-9 -9v18`);
    Object.assign(context, { strokeStyle: "white", lineWidth: 5 }).stroke(cross);
    Object.assign(context, { strokeStyle: "#c1121f", lineWidth: 2 }).stroke(cross);
  }

  /**
   * From a row of coordinates to CSS pixels, scaled so that the corners fit at every rotation.
   * @type {(hull: Hull) => (coordinates: Float32Array, row: number) => Point}
   */
  #createProjection(hull) {
    const [yaw, pitch] = this.isSolid ? [this.#yaw, this.#pitch] : [0, 0];
    const [cosYaw, sinYaw, cosPitch, sinPitch] = [yaw, pitch].flatMap((a) => [Math.cos(a), Math.sin(a)]);
    // Each axis is scaled to the corners' extent, or the last would be too thin to see.
    const [sx, sy, sz] = [0, 1, 2].map((axis) => {
      const values = hull.corners.filter((_, index) => index % 3 === axis);
      return this.isSolid ? 1 / (Math.max(...values) - Math.min(...values) || 1) : 1;
    });
    /** @type {(coordinates: Float32Array, row: number) => Point} */
    const rotate = (coordinates, row) => {
      const [x, y, z] = [
        coordinates[3 * row] * sx,
        coordinates[3 * row + 1] * sy,
        coordinates[3 * row + 2] * sz,
      ];
      return [x * cosYaw + z * sinYaw, -(y * cosPitch - (z * cosYaw - x * sinYaw) * sinPitch)];
    };
    const step = Math.ceil(hull.voxels.length / 500);
    const sample = Array.from({ length: hull.voxels.length / step }, (_, n) => rotate(hull.points, n * step));
    const corners = hull.names.map((_, row) => rotate(hull.corners, row));
    const [horizontal, vertical] = [this.canvas.clientWidth, this.canvas.clientHeight].map((length, axis) => {
      // The outer 1% of the voxels on each side may lie off the canvas: noise would shrink the simplex.
      const sorted = Float64Array.from(sample, (point) => point[axis]).sort();
      const trimmed = Math.floor(sorted.length / 100);
      const values = [...sorted.subarray(trimmed, sorted.length - trimmed), ...corners.map((p) => p[axis])];
      const [low, high] = [Math.min(...values), Math.max(...values)];
      const scale = (length - 2 * MARGIN_PX) / (high - low || 1);
      return { scale, offset: length / 2 - (scale * (low + high)) / 2 };
    });
    return (coordinates, row) => {
      const [x, y] = rotate(coordinates, row);
      return [horizontal.offset + horizontal.scale * x, vertical.offset + vertical.scale * y];
    };
  }

  /** @param {PointerEvent} start */
  #dragRotation(start) {
    const [yaw, pitch] = [this.#yaw, this.#pitch];
    trackDrag(({ clientX, clientY }) => {
      this.#yaw = yaw + RADIANS_PER_PX * (clientX - start.clientX);
      this.#pitch = clamp(pitch + RADIANS_PER_PX * (clientY - start.clientY), -Math.PI / 2, Math.PI / 2);
      this.view.requestRepaint();
    });
  }

  /**
   * Select the enclosed voxels; Shift adds them to the present selection.
   * @param {PointerEvent} start
   */
  #dragLasso(start) {
    const { view } = this;
    const hull = this.#hull;
    this.#lasso = [getPointerPosition(this.canvas, start)];
    trackDrag(
      (event) => {
        this.#lasso.push(getPointerPosition(this.canvas, event));
        view.requestRepaint();
      },
      () => {
        const polygon = this.#lasso.splice(0);
        if (!hull || hull !== this.#hull) return view.requestRepaint();
        const project = this.#createProjection(hull);
        const previous = start.shiftKey ? view.selection : null;
        const voxels = hull.voxels.filter(
          (voxel, row) => previous?.[voxel] || containsPoint(polygon, ...project(hull.points, row)),
        );
        if (!voxels.length) return this.clearSelection();
        const selection = view.createMask();
        for (const voxel of voxels) selection[voxel] = 1;
        view.update({ selection });
        view.moveToMask(selection);
        this.onSelect(voxels.length);
      },
    );
  }
}
