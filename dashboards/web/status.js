// Progress, alerts, and whether the numbers on screen belong to the present settings.

import { findElement, findElements } from "./dom.js";
import { EDITS } from "./forms.js";

/** @import { Messages } from "./messages.js" */
/** @import { Transport } from "./transport.js" */

const PING_INTERVAL_MS = 15_000;
const SERVER_TIMEOUT_MS = 90_000;

export class StatusBar {
  /** @type {Messages["state"]["status"]} */ #status = "computing";
  /** @type {Messages["progress"]} */ progress = { text: "", fraction: null };
  uploadCount = 0;

  /**
   * @param {HTMLElement} root
   * @param {Transport} transport
   * @param {() => boolean} isRendering
   * @param {AbortSignal} signal
   */
  constructor(root, transport, isRendering, signal) {
    this.root = root;
    this.transport = transport;
    this.isRendering = isRendering;
    transport.addListener("alert", ({ text, severity }) => this.showAlert(text, severity));
    transport.addListener("progress", (progress) => {
      this.progress = progress;
    });
    transport.addListener("state", ({ status, is_saved, can_undo, can_redo }) => {
      this.#status = status;
      root.classList.toggle("saved", is_saved);
      for (const element of findElements(root, ".editable")) element.inert = is_saved;
      findElement(root, "[data-action=undo]", HTMLButtonElement).disabled = !can_undo;
      findElement(root, "[data-action=redo]", HTMLButtonElement).disabled = !can_redo;
    });
    // A kernel that has died sends nothing, so a busy page polls it.
    const timer = setInterval(() => {
      if (root.ariaBusy !== "true") return;
      if (!transport.isPending()) transport.sendRequest("list_files", {});
      if (performance.now() - transport.lastActivityMs < SERVER_TIMEOUT_MS) return;
      this.showAlert(
        "The server does not answer. It may have stopped or run out of memory. Reload the page.",
      );
    }, PING_INTERVAL_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  /** @type {(text: string, severity?: string) => void} */
  showAlert(text, severity = "error") {
    const alert = findElement(this.root, `.alert.${severity}`, HTMLElement);
    findElement(alert, "span", HTMLElement).textContent = text;
    alert.hidden = false;
  }

  render() {
    const { root, transport, progress } = this;
    const isStale = this.#status === "computing" || transport.isPending(...EDITS);
    const isWorking = isStale || this.uploadCount > 0 || progress.text !== "";
    root.classList.toggle("stale", isStale);
    root.classList.toggle("working", isWorking);
    root.ariaBusy = String(isWorking || transport.isPending() || this.isRendering());
    findElement(root, ".status span", HTMLElement).textContent = isWorking ? progress.text || "Updating" : "";
    const bar = findElement(root, ".status progress", HTMLProgressElement);
    if (progress.fraction) bar.value = progress.fraction;
    else bar.removeAttribute("value");
  }
}
