// Builds the page and connects its parts. docs/architecture.md maps the modules.

import { createElement, findElement, findElements } from "./dom.js";
import { downloadFile, uploadFiles } from "./files.js";
import { EDITS, Form } from "./forms.js";
import { Panels } from "./panels.js";
import { bindPointer } from "./pointer.js";
import { RoiEditor } from "./rois.js";
import { StatusBar } from "./status.js";
import { bindToolbar, getShortcut } from "./toolbar.js";
import { Transport } from "./transport.js";
import { View } from "./view.js";

/** @import { Model, Voxel } from "./messages.js" */

/**
 * Start the dashboard in `container`, and return a function that stops it.
 * @type {(model: Model, container: HTMLElement) => () => void}
 */
export function startDashboard(model, container) {
  const controller = new AbortController();
  const transport = new Transport(model, controller.signal);
  const root = container.appendChild(
    createElement("div", { className: "dce", ariaBusy: "true", tabIndex: -1 }),
  );
  root.dataset.lmSuppressShortcuts = "true"; // or in JupyterLab the viewer's keys would edit the notebook
  transport.addListener("page", ({ html }) => {
    if (root.firstChild) return; // another view of this widget has connected
    root.innerHTML = html;
    new Page(root, transport, controller.signal).showTab(
      sessionStorage.getItem("dcelib-tab") ?? "compartments",
    );
  });
  // sessionStorage survives a reload, and belongs to this browser tab alone.
  const key = sessionStorage.getItem("dcelib-client") ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("dcelib-client", key);
  transport.sendRequest("connect", { client_key: key });
  return () => controller.abort();
}

class Page {
  view = new View();
  #uploads = Promise.resolve();
  /** @type {number | undefined} */ #revealedGridId = -1;

  /**
   * @param {HTMLElement} root
   * @param {Transport} transport
   * @param {AbortSignal} signal
   */
  constructor(root, transport, signal) {
    const { view } = this;
    this.root = root;
    this.transport = transport;
    transport.addListener("grid", ({ grid }) => view.setGrid(grid, transport));
    this.form = new Form(root, transport);
    this.editor = new RoiEditor(root, view, transport);
    this.panels = new Panels(root, view, transport, (viewport) => {
      bindPointer(viewport, this.editor, (voxel) => this.selectVoxel(voxel));
    });
    const isRendering = () => view.isRepaintPending || this.panels.pendingFigureCount > 0;
    this.status = new StatusBar(root, transport, isRendering, signal);
    bindToolbar(root, view);

    let wasEditing = false;
    transport.onActivity = () => {
      const isEditing = transport.isPending(...EDITS);
      if (isEditing && !wasEditing && !this.editor.isAddingRuns) this.dismissAlerts();
      wasEditing = isEditing;
      this.status.render();
    };
    view.addEventListener("change", () => this.status.render());
    transport.addListener("alert", ({ settings }) => this.#revealControl(settings));
    signal.addEventListener("abort", () => clearInterval(view.cineTimer));
    // Files may have been copied into the data directory meanwhile.
    window.addEventListener("focus", () => transport.sendRequest("list_files", {}), { signal });
    document.addEventListener("keydown", (event) => this.#handleKey(event), { signal });
    root.addEventListener("click", (event) => this.#handleClick(event));
    root.addEventListener("change", (event) => this.#handleChange(event));
    root.addEventListener("dragover", (event) => event.preventDefault());
    root.addEventListener("drop", (event) => {
      event.preventDefault();
      this.queueUpload([...(event.dataTransfer?.files ?? [])]);
    });
  }

  /** @param {string} name */
  showTab(name) {
    const { root } = this;
    root.dataset.tab = name;
    sessionStorage.setItem("dcelib-tab", name);
    for (const tab of findElements(root, "[role=tab]")) tab.ariaSelected = String(tab.dataset.value === name);
    for (const part of findElements(root, "[data-tabs]"))
      part.hidden = !part.dataset.tabs?.split(" ").includes(name);
    const visible = findElements(root, "[data-panel]").filter(
      (panel) => !panel.closest("[data-tabs][hidden]"),
    );
    this.transport.sendRequest("show_panels", { names: visible.map((panel) => panel.dataset.panel ?? "") });
    this.view.requestRepaint();
  }

  /** @param {Voxel | null} voxel */
  selectVoxel(voxel) {
    this.view.update({ selectedVoxel: voxel, ...(voxel && { cursor: [...voxel], isPositionPinned: true }) });
    this.transport.sendRequest("select_voxel", { voxel });
  }

  dismissAlerts() {
    for (const alert of findElements(this.root, ".alert")) alert.hidden = true;
    this.form.markInvalid([]);
  }

  /** @param {File[]} files */
  queueUpload(files) {
    if (!files.length) return;
    const { status } = this;
    status.uploadCount++;
    status.render();
    this.view.isPositionPinned = false;
    /** @param {number} fraction */
    const showProgress = (fraction) => Object.assign(status, { progress: { text: "Uploading", fraction } });
    this.#uploads = this.#uploads
      .then(() => uploadFiles(this.transport, files, showProgress))
      .catch((error) => status.showAlert(`The upload failed: ${error.message} Upload a directory as a zip.`))
      .finally(() => {
        status.uploadCount--;
        if (status.progress.text === "Uploading") status.progress = { text: "", fraction: null };
        status.render();
      });
  }

  /**
   * Open the Acquisition tab for a scan's first missing value, unless the user is already working on it.
   * @param {string[]} settings
   */
  #revealControl(settings) {
    const { root, view } = this;
    if (view.grid?.id === this.#revealedGridId || view.isPositionPinned) return;
    if (!settings.some((name) => root.querySelector(`.form [name=${name}]`))) return;
    this.#revealedGridId = view.grid?.id;
    this.showTab("acquisition");
  }

  /** @param {MouseEvent} event */
  #handleClick({ target }) {
    const { view, transport, editor } = this;
    const button = target instanceof Element ? target.closest("button") : null;
    const { action = "", value = "" } = button?.dataset ?? {};
    /** @type {Record<string, () => unknown>} */
    const actions = {
      showTab: () => this.showTab(value),
      dismissAlerts: () => this.dismissAlerts(),
      undo: () => transport.sendRequest("undo_edit", {}),
      redo: () => transport.sendRequest("redo_edit", {}),
      resetSettings: () => transport.sendRequest("reset_settings", {}),
      reanalyseResult: () => transport.sendRequest("reanalyse_result", {}),
      deleteUploads: () =>
        confirm("Delete your uploads from the server?") && transport.sendRequest("delete_uploads", {}),
      openSource: () => transport.sendRequest("open_source", { source: value }),
      useArtery: () => transport.sendRequest("set_setting", { name: "artery_voxel", value }),
      selectVoxel: () => this.selectVoxel(value ? /** @type {Voxel} */ (value.split(",").map(Number)) : null),
      keepVisit: () => transport.sendRequest("add_visit", { source: "" }),
      removeVisit: () => transport.sendRequest("remove_visit", { index: Number(value) }),
      stepCohort: () => transport.sendRequest("step_cohort", { step: Number(value) }),
      download: () => {
        findElement(this.root, "#dce-downloads", HTMLElement).hidePopover();
        downloadFile(transport, value);
      },
      addRoi: () => editor.addRoi(),
      interpolateSlices: () => editor.interpolateSlices(),
      clearSelection: () => this.panels.hull.clearSelection(),
      toggleCine: () => view.toggleCine(),
      zoom: () => view.zoomCamera(Number(value)),
      resetDisplay: () => view.resetDisplay(),
      zoomToRoi: () => Object.assign(view.cameras.scan, view.moveToMask(view.activeRoi?.mask)),
    };
    actions[action]?.();
  }

  /** @param {Event} event */
  #handleChange({ target }) {
    if (target instanceof HTMLInputElement && target.files) {
      this.queueUpload([...target.files]);
      target.value = "";
    }
    if (!(target instanceof HTMLSelectElement)) return;
    const { name, value } = target;
    if (name === "mask") this.view.isPositionPinned = false;
    if (name === "overlay") this.transport.sendRequest("select_overlay", { name: value });
    if (name === "visit_roi") this.transport.sendRequest("select_visit_roi", { name: value });
    if (name === "diagnostic") this.transport.sendRequest("filter_cohort", { code: value });
    if (name === "cohort" && value) this.transport.sendRequest("open_source", { source: value });
    if (name === "visit" && value) this.transport.sendRequest("add_visit", { source: value });
    if (["visit", "cohort"].includes(name)) target.value = "";
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    const { target, key, ctrlKey, metaKey, altKey, shiftKey } = event;
    if (!(target instanceof HTMLElement) || this.view.isDrawing || target.matches("[type=text]")) return;
    if (target !== document.body && !this.root.contains(target)) return; // another JupyterLab cell
    let action;
    if (ctrlKey || metaKey) {
      const isRedo = key === "y" || (shiftKey && key.toLowerCase() === "z");
      if (isRedo || key === "z")
        action = () => this.transport.sendRequest(isRedo ? "redo_edit" : "undo_edit", {});
    } else if (
      !altKey &&
      !target.matches("select") &&
      !(target.matches("[type=range]") && key.startsWith("Arrow"))
    ) {
      action = getShortcut(this.view, key);
    }
    if (!action) return;
    event.preventDefault();
    action();
  }
}
