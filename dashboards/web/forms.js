// The settings' controls and the file pickers. Python never overwrites a value that is being edited.

import { createElement, findElements } from "./dom.js";

/** @import { Entry, Messages, Requests } from "./messages.js" */
/** @import { Transport } from "./transport.js" */
/** @typedef {HTMLInputElement | HTMLSelectElement} Control */

/** @type {(keyof Requests)[]} The requests that change the settings. */
export const EDITS = [
  "set_setting",
  "set_rois",
  "open_source",
  "reset_settings",
  "reanalyse_result",
  "undo_edit",
  "redo_edit",
  "finish_upload",
  "step_cohort",
];
/** @type {Record<string, string>} */
const GROUP_LABELS = {
  demo: "Demos",
  result: "Saved results",
  settings: "Settings files",
  cohort: "Cohorts",
  image: "Images",
  table: "Tables",
};

export class Form {
  /** @type {Set<Control>} Controls with input that has not been sent. */ #edited = new Set();
  /** @type {Messages["state"]["values"]} */ #values = {};
  #entriesJson = "";

  /**
   * @param {HTMLElement} root
   * @param {Transport} transport
   */
  constructor(root, transport) {
    this.root = root;
    this.transport = transport;
    this.controls = /** @type {Control[]} */ (findElements(root, "[data-setting]"));
    for (const control of this.controls) this.#bindControl(control);
    transport.addListener("files", ({ entries }) => this.#setEntries(entries));
    transport.addListener("state", ({ values }) => {
      this.#values = values;
      this.#showValues();
    });
    transport.addListener("reply", () => this.#showValues());
    transport.addListener("alert", ({ settings }) => this.markInvalid(settings));
  }

  /** @param {string[]} names */
  markInvalid(names) {
    for (const control of this.controls) control.ariaInvalid = String(names.includes(control.name));
  }

  /** @param {Control} control */
  #bindControl(control) {
    const commitValue = () => {
      if (!this.#edited.delete(control)) return;
      const { name, value } = control;
      const isCheckbox = control instanceof HTMLInputElement && control.type === "checkbox";
      if (name === "series") this.transport.sendRequest("open_source", { source: value });
      else this.transport.sendRequest("set_setting", { name, value: isCheckbox ? control.checked : value });
    };
    control.addEventListener("input", () => {
      this.#edited.add(control);
      showOutput(control);
    });
    if (control.type !== "text") return control.addEventListener("change", commitValue);
    // Switching to another window also blurs the control, and the text may be half typed then.
    control.addEventListener("blur", () => document.activeElement !== control && commitValue());
    /** @type {HTMLElement} */ (control).addEventListener("keydown", ({ key }) => {
      if (key === "Enter") commitValue();
      if (key === "Escape" && this.#edited.delete(control)) this.#showValues();
    });
  }

  #showValues() {
    if (this.transport.isPending(...EDITS)) return; // the values predate that edit
    for (const control of this.controls) {
      if (!this.#edited.has(control))
        setControlValue(control, this.#values[control.dataset.setting || control.name]);
    }
  }

  /** @param {Entry[]} entries */
  #setEntries(entries) {
    const json = JSON.stringify(entries);
    if (json === this.#entriesJson) return; // rebuilding would close an open list
    this.#entriesJson = json;
    for (const select of findElements(this.root, "[data-files]")) {
      for (const group of findElements(select, "optgroup")) group.remove();
      for (const kind of select.dataset.files?.split(" ") ?? []) {
        const options = entries
          .filter((entry) => entry.kind === kind)
          .map((e) => new Option(e.label, e.value));
        if (options.length)
          select.append(createElement("optgroup", { label: GROUP_LABELS[kind] }, ...options));
      }
    }
    this.#showValues();
  }
}

/** @type {(control: Control, value: string | number | boolean | null | undefined) => void} */
function setControlValue(control, value) {
  const text = String(value ?? "");
  if (control instanceof HTMLSelectElement) {
    const placeholder = control.querySelector("option.unlisted");
    if (control.value === text && !placeholder) return;
    placeholder?.remove();
    if (![...control.options].some((option) => option.value === text)) {
      const textContent = text.split(/[\\/]/).pop();
      control.prepend(
        createElement("option", { className: "unlisted", disabled: true, value: text, textContent }),
      );
    }
  } else if (control.type === "checkbox") control.checked = value === true;
  if (control.value !== text) control.value = text;
  showOutput(control);
}

/** @param {Control} control */
function showOutput(control) {
  const output = control.parentElement?.querySelector("output");
  if (output) output.value = control.value;
}
