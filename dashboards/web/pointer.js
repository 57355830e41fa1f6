// What the pointer does on a viewport: inspect, draw, pan, zoom, scroll slices, and window and level.

import { trackDrag } from "./dom.js";
import { fillPolygon, fillStroke } from "./raster.js";

/** @import { Grid, Voxel } from "./messages.js" */
/** @import { Point } from "./raster.js" */
/** @import { RoiEditor } from "./rois.js" */
/** @import { Viewport } from "./viewport.js" */

const CLICK_TOLERANCE_PX = 4;
const WHEEL_PX_PER_SLICE = 50; // a mouse wheel's notch is at least this; a touchpad's steps add up to it
const DRAG_PX_PER_WINDOW = 200;

/**
 * @param {Viewport} viewport
 * @param {RoiEditor} editor
 * @param {(voxel: Voxel) => void} selectVoxel
 */
export function bindPointer(viewport, editor, selectVoxel) {
  const { canvas, view } = viewport;
  let wheelPx = 0;

  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
  canvas.addEventListener("pointerdown", (event) => {
    const { grid, tool } = view;
    if (!grid) return;
    if (event.button === 2) dragWindow(viewport, event);
    else if (event.button === 1) dragCamera(viewport, grid, event, () => {});
    else if (tool === "inspect") dragCamera(viewport, grid, event, selectVoxel);
    else if (tool === "grow") dragCamera(viewport, grid, event, (voxel) => editor.growRegion(voxel));
    else dragStroke(viewport, grid, event, editor);
  });
  canvas.addEventListener("pointermove", (event) => {
    viewport.pointer = view.grid && viewport.getPoint(view.grid, event);
    if (["brush", "eraser"].includes(view.tool)) view.requestRepaint();
  });
  canvas.addEventListener("pointerleave", () => {
    viewport.pointer = null;
    view.requestRepaint();
  });
  canvas.addEventListener("wheel", (event) => {
    if (!view.grid) return;
    event.preventDefault();
    const { across, down, through } = viewport.getSlice(view.grid).plane;
    if (event.ctrlKey || event.metaKey) {
      const anchor = [...viewport.camera.centre];
      [anchor[across], anchor[down]] = viewport.getPoint(view.grid, event);
      view.zoomCamera(Math.exp(-event.deltaY / 400), viewport.camera, anchor);
      return;
    }
    wheelPx += event.deltaY;
    if (Math.abs(wheelPx) < WHEEL_PX_PER_SLICE) return;
    view.stepSlice(-Math.sign(wheelPx), through);
    wheelPx = 0;
  });
}

/** @type {(viewport: Viewport, start: PointerEvent) => void} */
function dragWindow({ view }, start) {
  const { level, width } = view;
  trackDrag(({ clientX, clientY }) => {
    view.update({
      width: Math.max(width * Math.exp((clientX - start.clientX) / DRAG_PX_PER_WINDOW), 1),
      level: level + (width * (clientY - start.clientY)) / DRAG_PX_PER_WINDOW,
    });
  });
}

/**
 * Pan; a drag shorter than `CLICK_TOLERANCE_PX` is a click on a voxel.
 * @type {(viewport: Viewport, grid: Grid, start: PointerEvent, onClick: (voxel: Voxel) => void) => void}
 */
function dragCamera(viewport, grid, start, onClick) {
  const { across, down } = viewport.getSlice(grid).plane;
  const [x, y] = viewport.getPoint(grid, start);
  let isClick = true;
  trackDrag(
    (event) => {
      isClick &&=
        Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) < CLICK_TOLERANCE_PX;
      if (isClick) return;
      const point = viewport.getPoint(grid, event);
      viewport.camera.centre[across] += x - point[0];
      viewport.camera.centre[down] += y - point[1];
      viewport.view.requestRepaint();
    },
    () => {
      const voxel = /** @type {Voxel} */ ([...viewport.view.cursor]);
      [voxel[across], voxel[down]] = [Math.floor(x), Math.floor(y)];
      if (isClick && voxel.every((index, axis) => index >= 0 && index < grid.shape[axis])) onClick(voxel);
    },
  );
}

/**
 * A stroke of the brush, eraser or lasso. Shift makes any of them remove voxels.
 * @type {(viewport: Viewport, grid: Grid, start: PointerEvent, editor: RoiEditor) => void}
 */
function dragStroke(viewport, grid, start, editor) {
  const { view } = viewport;
  const mask = editor.getEditableMask();
  if (!mask) return;
  const [slice, isLasso] = [viewport.getSlice(grid), view.tool === "lasso"];
  const value = view.tool === "eraser" || start.shiftKey ? 0 : 1;
  /** @type {Point} */
  let previous = viewport.getPoint(grid, start);
  /** @param {PointerEvent} event */
  const extendStroke = (event) => {
    const point = viewport.getPoint(grid, event);
    if (isLasso) viewport.lasso.push(point);
    else fillStroke(mask, slice, previous, point, viewport.getBrushRadii(grid), value);
    previous = point;
    view.requestRepaint();
  };
  view.update({ isDrawing: true, isPositionPinned: true });
  editor.transport.deferMessages();
  extendStroke(start);
  trackDrag(extendStroke, () => {
    if (isLasso) fillPolygon(mask, slice, viewport.lasso.splice(0), value);
    view.update({ isDrawing: false });
    editor.commitRois();
    editor.transport.resumeMessages();
  });
}
