// The viewer's controls and keyboard shortcuts, kept in step with the view.

import { findElement, findElements } from "./dom.js";

/** @import { View } from "./view.js" */

/** @type {(root: HTMLElement, view: View) => void} */
export function bindToolbar(root, view) {
  const getDefaultWidth = () => (view.grid ? view.grid.window[1] - view.grid.window[0] : 1);
  const getBlack = () => view.grid?.window[0] ?? 0;
  /** @type {Record<string, [get: () => number, set: (value: number) => void]>} */
  const bindings = {
    slice: [() => view.cursor[view.plane?.through ?? 0], (index) => view.setSlice(index)],
    frame: [() => view.frame, (frame) => view.setFrame(frame)],
    plane: [() => view.planeIndex, (planeIndex) => view.update({ planeIndex })],
    opacity: [() => view.opacity, (opacity) => view.update({ opacity })],
    brush: [() => view.brushDiameter, (brushDiameter) => view.update({ brushDiameter })],
    width: [
      () => view.width / getDefaultWidth(),
      (ratio) => view.update({ width: ratio * getDefaultWidth() }),
    ],
    level: [
      () => (view.level - getBlack()) / getDefaultWidth(),
      (ratio) => view.update({ level: getBlack() + ratio * getDefaultWidth() }),
    ],
  };
  /** @type {(name: string) => HTMLInputElement} */
  const getControl = (name) =>
    /** @type {HTMLInputElement} */ (findElement(root, `[name=${name}]`, HTMLElement));
  for (const [name, [, setValue]] of Object.entries(bindings)) {
    getControl(name).addEventListener("input", () => setValue(Number(getControl(name).value)));
  }
  const tools = /** @type {HTMLInputElement[]} */ (findElements(root, "[name=tool]"));
  for (const radio of tools) radio.addEventListener("change", () => view.update({ tool: radio.value }));

  view.addEventListener("change", () => {
    const { grid, plane } = view;
    if (!grid || !plane) return;
    getControl("slice").max = String(grid.shape[plane.through] - 1);
    getControl("frame").max = String(grid.frame_count - 1);
    for (const [index, option] of findElements(getControl("plane"), "option").entries()) {
      if (option.textContent !== grid.planes[index].name) option.textContent = grid.planes[index].name;
    }
    for (const [name, [getValue]] of Object.entries(bindings)) getControl(name).value = String(getValue());
    for (const radio of tools) radio.checked = radio.value === view.tool;
    const seconds = grid.times_s ? ` (${Math.round(grid.times_s[view.frame])} s)` : "";
    findElement(root, ".slice-index", HTMLElement).textContent = String(view.cursor[plane.through]);
    findElement(root, ".frame-index", HTMLElement).textContent = `${view.frame}${seconds}`;
    findElement(root, "[data-action=toggleCine]", HTMLElement).ariaPressed = String(Boolean(view.cineTimer));
  });
}

/**
 * The action for a key pressed without Ctrl or Alt; page.html lists them.
 * @type {(view: View, key: string) => (() => void) | undefined}
 */
export function getShortcut(view, key) {
  const tool = ["inspect", "lasso", "brush", "eraser", "grow"].find((name) => name[0] === key);
  if (tool) return () => view.update({ tool });
  return {
    ArrowUp: () => view.stepSlice(1),
    ArrowDown: () => view.stepSlice(-1),
    ArrowRight: () => view.setFrame(view.frame + 1),
    ArrowLeft: () => view.setFrame(view.frame - 1),
    c: () => view.toggleCine(),
    "+": () => view.zoomCamera(1.4),
    "=": () => view.zoomCamera(1.4),
    "-": () => view.zoomCamera(1 / 1.4),
    0: () => view.resetDisplay(),
    p: () => view.update({ planeIndex: (view.planeIndex + 1) % 3 }),
    o: () => view.update({ opacity: view.opacity ? 0 : 0.8 }),
    "[": () => view.update({ brushDiameter: Math.max(view.brushDiameter - 1, 1) }),
    "]": () => view.update({ brushDiameter: view.brushDiameter + 1 }),
  }[key];
}
