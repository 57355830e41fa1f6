// What the images show. All of it lives in the page, so no computation can delay or override it.

import { BlockCache } from "./blocks.js";
import { clamp } from "./dom.js";
import { countVoxelsByAxis } from "./raster.js";

/** @import { Grid, Layer, Plane, Voxel } from "./messages.js" */
/** @import { Transport } from "./transport.js" */
/** @typedef {{centre: number[], size: number[]}} Camera The box of voxels that must fit a viewport. */
/** @typedef {{name: string, label: number, mask: Uint8Array}} Roi */

const CINE_INTERVAL_MS = 100;
const FRAME_SETTLE_MS = 400;

/** Dispatches "change" at most once for each animation frame. */
export class View extends EventTarget {
  /** @type {Grid | null} */ grid = null;
  /** @type {BlockCache | null} */ blocks = null;
  /** @type {Voxel} The slice index along each voxel axis. */ cursor = [0, 0, 0];
  frame = 0;
  planeIndex = 0;
  isFrameChanging = false;
  /** Whether the user has chosen a slice or drawn since the ROIs were requested. */
  isPositionPinned = false;
  level = 0;
  width = 1;
  opacity = 0.8;
  tool = "inspect";
  /** In voxels of the smallest side. */ brushDiameter = 5;
  /** @type {Record<"scan" | "tiles", Camera>} */
  cameras = { scan: { centre: [], size: [] }, tiles: { centre: [], size: [] } };
  /** @type {Layer | null} */ overlay = null;
  /** @type {Uint8Array | null} The input function's voxels. */ artery = null;
  /** @type {Uint8Array | null} The voxels inside a lasso on the hull. */ selection = null;
  /** @type {Voxel | null} */ selectedVoxel = null;
  /** @type {Roi[]} */ rois = [];
  activeRoiIndex = 0;
  isDrawing = false;
  isRepaintPending = false;
  cineTimer = 0;
  #settleTimer = 0;

  requestRepaint() {
    if (this.isRepaintPending) return;
    this.isRepaintPending = true;
    requestAnimationFrame(() => {
      this.isRepaintPending = false;
      this.dispatchEvent(new Event("change"));
    });
  }

  /** @param {Partial<View>} changes */
  update(changes) {
    Object.assign(this, changes);
    this.requestRepaint();
  }

  /**
   * @param {Grid | null} grid
   * @param {Transport} transport
   */
  setGrid(grid, transport) {
    const previous = this.grid;
    this.update({ grid });
    if (grid?.image_id !== previous?.image_id) {
      this.blocks = grid && new BlockCache(transport, grid, () => this.requestRepaint());
    }
    if (grid?.id === previous?.id) return;
    this.update({ overlay: null, artery: null, selection: null, selectedVoxel: null, rois: [] });
    if (!grid) return;
    const cursor = /** @type {Voxel} */ (grid.shape.map((length) => length >> 1));
    this.update({ cursor, frame: grid.initial_frame, planeIndex: 0, isPositionPinned: false });
    this.resetDisplay();
  }

  resetDisplay() {
    if (!this.grid) return;
    const [black, white] = this.grid.window;
    this.update({ level: (black + white) / 2, width: white - black });
    this.cameras.scan = { centre: this.grid.shape.map((length) => length / 2), size: [...this.grid.shape] };
  }

  /** @returns {Plane | undefined} */
  get plane() {
    return this.grid?.planes[this.planeIndex];
  }

  /** @returns {Roi | undefined} */
  get activeRoi() {
    return this.rois[this.activeRoiIndex];
  }

  createMask() {
    return new Uint8Array(this.grid?.shape.reduce((product, length) => product * length) ?? 0);
  }

  /** @type {(index: number, axis?: number) => void} */
  setSlice(index, axis = this.plane?.through) {
    if (!this.grid || axis === undefined || this.isDrawing) return;
    this.cursor[axis] = clamp(index, 0, this.grid.shape[axis] - 1);
    this.update({ isPositionPinned: true, isFrameChanging: false });
  }

  /** @type {(step: number, axis?: number) => void} */
  stepSlice(step, axis = this.plane?.through ?? 0) {
    this.setSlice(this.cursor[axis] + step, axis);
  }

  /** @param {number} frame */
  setFrame(frame) {
    this.update({ frame: clamp(frame, 0, (this.grid?.frame_count ?? 1) - 1), isFrameChanging: true });
    clearTimeout(this.#settleTimer);
    this.#settleTimer = setTimeout(() => this.update({ isFrameChanging: false }), FRAME_SETTLE_MS);
  }

  toggleCine() {
    clearInterval(this.cineTimer);
    const showNextFrame = () => this.setFrame((this.frame + 1) % (this.grid?.frame_count ?? 1));
    this.update({ cineTimer: this.cineTimer ? 0 : setInterval(showNextFrame, CINE_INTERVAL_MS) });
  }

  /**
   * Magnify by `factor`, keeping the point `anchor` still.
   * @type {(factor: number, camera?: Camera, anchor?: number[]) => void}
   */
  zoomCamera(factor, camera = this.cameras.scan, anchor = camera.centre) {
    const extent = Math.max(...camera.size);
    const ratio = clamp(extent / factor, 4, 4 * Math.max(...(this.grid?.shape ?? [1]))) / extent;
    camera.centre = camera.centre.map((centre, axis) => anchor[axis] + (centre - anchor[axis]) * ratio);
    camera.size = camera.size.map((size) => size * ratio);
    this.requestRepaint();
  }

  /**
   * Go to the slices that hold most of `mask`, and return a camera that frames it.
   * @param {Uint8Array | undefined} mask
   */
  moveToMask(mask) {
    if (!this.grid || !mask?.includes(1)) return null;
    const counts = countVoxelsByAxis(mask, this.grid.shape);
    const cursor = counts.map((row) => {
      const maximum = Math.max(...row);
      const fullest = row.flatMap((count, index) => (count === maximum ? [index] : []));
      return fullest[fullest.length >> 1];
    });
    this.update({ cursor: /** @type {Voxel} */ (cursor) });
    const start = counts.map((row) => row.findIndex(Boolean));
    return frameBox(
      start,
      counts.map((row, axis) => row.findLastIndex(Boolean) + 1 - start[axis]),
    );
  }
}

/**
 * A camera on a box of voxels, with a margin of anatomy.
 * @type {(start: number[], size: number[]) => Camera}
 */
export const frameBox = (start, size) => ({
  centre: start.map((first, axis) => first + size[axis] / 2),
  size: size.map((length) => 1.15 * length + 4),
});
