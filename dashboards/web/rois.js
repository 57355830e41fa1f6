// The named ROIs. The page edits them at once and sends the whole set to Python after each edit.

import { createElement, findElement } from "./dom.js";
import { encodeRuns, fillRuns } from "./raster.js";
import { ROI_COLOURS } from "./viewport.js";

/** @import { RoiRuns, Runs, Voxel } from "./messages.js" */
/** @import { Transport } from "./transport.js" */
/** @import { View } from "./view.js" */

export class RoiEditor {
  /** True while a computed region is committed, which must not dismiss the alert about it. */
  isAddingRuns = false;

  /**
   * @param {HTMLElement} root
   * @param {View} view
   * @param {Transport} transport
   */
  constructor(root, view, transport) {
    this.root = root;
    this.view = view;
    this.transport = transport;
    this.select = findElement(root, "[name=roi]", HTMLSelectElement);
    this.select.addEventListener("change", () => this.activateRoi(this.select.selectedIndex));
    transport.addListener("grid", () => view.rois.length || this.#renderList()); // a new scan clears them
    transport.addListener("rois", ({ rois }) => this.#receiveRois(rois));
  }

  /** The active ROI's mask; null for a saved result, which is read-only. */
  getEditableMask() {
    if (this.root.classList.contains("saved")) return null;
    if (!this.view.activeRoi) this.addRoi();
    return this.view.activeRoi?.mask ?? null;
  }

  addRoi() {
    const { view } = this;
    if (!view.grid) return;
    let label = Math.max(0, ...view.rois.map((roi) => roi.label)) + 1;
    while (view.rois.some(({ name }) => name === `ROI ${label}`)) label++;
    view.rois.push({ name: `ROI ${label}`, label, mask: view.createMask() });
    if (view.tool === "inspect") view.tool = "lasso";
    this.activateRoi(view.rois.length - 1);
  }

  /** @param {number} index */
  activateRoi(index) {
    this.view.update({ activeRoiIndex: Math.max(index, 0) });
    this.transport.sendRequest("select_roi", { name: this.view.activeRoi?.name ?? "" });
    this.#renderList();
  }

  commitRois() {
    if (!this.view.grid) return;
    const rois = this.view.rois.map(({ name, label, mask }) => ({ name, label, runs: encodeRuns(mask) }));
    this.transport.sendRequest("set_rois", { grid_id: this.view.grid.id, rois });
    this.view.requestRepaint();
  }

  /** @param {Voxel} voxel */
  growRegion(voxel) {
    this.#addRuns(() => this.transport.sendRequest("grow_region", { voxel }));
  }

  interpolateSlices() {
    const axis = this.view.plane?.through ?? 2;
    this.#addRuns((mask) =>
      this.transport.sendRequest("interpolate_slices", { runs: encodeRuns(mask), axis }),
    );
  }

  /**
   * Add the voxels that Python computes to the active ROI, keeping any stroke drawn meanwhile.
   * @param {(mask: Uint8Array) => Promise<Runs | undefined>} requestRuns
   */
  async #addRuns(requestRuns) {
    const mask = this.getEditableMask();
    const runs = mask && (await requestRuns(mask));
    if (!runs || !this.view.rois.some((roi) => roi.mask === mask)) return;
    fillRuns(mask, runs);
    this.isAddingRuns = true;
    this.commitRois();
    this.isAddingRuns = false;
  }

  /** @param {RoiRuns[]} rois */
  #receiveRois(rois) {
    const { view } = this;
    if (this.transport.isPending("set_rois")) return; // the newer drawing supersedes them
    const activeName = view.activeRoi?.name;
    view.rois = rois.map(({ name, label, runs }) => ({
      name,
      label,
      mask: fillRuns(view.createMask(), runs),
    }));
    this.activateRoi(rois.findIndex(({ name }) => name === activeName));
    if (!view.isPositionPinned) view.moveToMask(view.activeRoi?.mask);
  }

  #renderList() {
    const { view } = this;
    this.select.replaceChildren(...view.rois.map(({ name }) => new Option(name)));
    this.select.selectedIndex = view.activeRoiIndex;
    this.select.hidden = !view.rois.length;
    const rows = view.rois.map((roi, index) => {
      const checked = index === view.activeRoiIndex;
      const radio = createElement("input", { type: "radio", checked, ariaLabel: `Edit ${roi.name}` });
      radio.addEventListener("change", () => this.activateRoi(index));
      const swatch = createElement("span", { className: "key" });
      swatch.style.background = ROI_COLOURS[index % ROI_COLOURS.length];
      const input = createElement("input", { type: "text", value: roi.name, ariaLabel: "ROI name" });
      input.addEventListener("change", () => {
        const name = input.value.trim();
        const isValid = name && !view.rois.some((other) => other !== roi && other.name === name);
        input.setCustomValidity(isValid ? "" : "Each ROI needs a name that no other ROI has.");
        if (!input.reportValidity()) return;
        // The list is not rebuilt here: that would discard the click that moved the focus.
        roi.name = this.select.options[index].text = name;
        this.commitRois();
        this.transport.sendRequest("select_roi", { name: view.activeRoi?.name ?? "" });
      });
      const button = createElement("button", { ariaLabel: `Delete ${roi.name}` }, "×");
      button.addEventListener("click", () => {
        const active = view.activeRoi;
        view.rois.splice(index, 1);
        this.commitRois();
        this.activateRoi(active ? view.rois.indexOf(active) : 0);
      });
      return createElement("li", {}, radio, swatch, input, button);
    });
    findElement(this.root, ".roi-list", HTMLElement).replaceChildren(...rows);
  }
}
