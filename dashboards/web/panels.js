// Puts each content that Python sends into the element with that `data-panel`, and repaints the canvases.

import { drawChart } from "./chart.js";
import { createElement, findElement, findElements } from "./dom.js";
import { HullPlot } from "./hull.js";
import { frameBox } from "./view.js";
import { Viewport } from "./viewport.js";

/** @import { Content, Layer, Plotly, Variant } from "./messages.js" */
/** @import { Transport } from "./transport.js" */
/** @import { View } from "./view.js" */

export class Panels {
  /** @type {Map<HTMLElement, Content>} */ #contents = new Map();
  /** @type {Viewport[]} */ #viewports = [];
  /** @type {Promise<Plotly> | undefined} */ #plotly;
  #tileBox = "";
  pendingFigureCount = 0;

  /**
   * @param {HTMLElement} root
   * @param {View} view
   * @param {Transport} transport
   * @param {(viewport: Viewport) => void} bindViewport
   */
  constructor(root, view, transport, bindViewport) {
    this.root = root;
    this.view = view;
    this.transport = transport;
    this.bindViewport = bindViewport;
    this.hull = new HullPlot(view, findElement(root, "[name=rotate]", HTMLInputElement), (count) => {
      findElement(root, ".selection", HTMLElement).hidden = count === null;
      findElement(root, ".selection output", HTMLElement).textContent = count?.toLocaleString("en") ?? "";
    });
    const observer = new ResizeObserver((entries) => {
      for (const { target } of entries) this.#drawToSize(/** @type {HTMLElement} */ (target));
      view.requestRepaint();
    });
    for (const element of findElements(root, "[data-panel], [data-viewport]")) observer.observe(element);
    for (const element of findElements(root, "[data-viewport]")) {
      const variant = /** @type {Variant | undefined} */ (element.dataset.variant);
      const options = { planeOffset: Number(element.dataset.viewport), variant, layer: variant && null };
      element.append(this.#createViewport(options));
    }
    transport.addListener("panels", ({ contents }) => {
      for (const [name, content] of Object.entries(contents)) {
        this.#setContent(findElement(root, `[data-panel=${name}]`, HTMLElement), content);
      }
      view.requestRepaint();
    });
    view.addEventListener("change", () => {
      this.#viewports = this.#viewports.filter(({ canvas }) => root.contains(canvas));
      for (const viewport of this.#viewports) viewport.paint();
      this.hull.paint();
    });
  }

  /** @param {ConstructorParameters<typeof Viewport>[1]} options */
  #createViewport(options) {
    const viewport = new Viewport(this.view, options);
    this.#viewports.push(viewport);
    this.bindViewport(viewport);
    return viewport.canvas;
  }

  /** @type {(element: HTMLElement, content: Content) => void} */
  #setContent(element, content) {
    const previous = this.#contents.get(element);
    this.#contents.set(element, content);
    element.dataset.kind = content.kind;
    if (previous?.kind === "hull" || content.kind === "hull") {
      this.hull.setHull(content.kind === "hull" ? content : null);
      findElement(this.root, ".rotate", HTMLElement).hidden = !this.hull.isSolid;
    }
    if (content.kind === "html") element.innerHTML = content.html;
    else if (content.kind === "hull") element.replaceChildren(this.hull.canvas);
    else if (content.kind === "tiles") this.#setTiles(element, content.layers);
    else if (content.kind === "overlay") this.#setOverlay(element, content);
    else this.#drawToSize(element);
  }

  /** @type {(element: HTMLElement, layers: Layer[]) => void} */
  #setTiles(element, layers) {
    const { start, size } = layers[0];
    const box = `${this.view.grid?.id} ${start} ${size}`;
    if (box !== this.#tileBox) this.view.cameras.tiles = frameBox(start, size);
    this.#tileBox = box;
    const tiles = layers.map((layer) => {
      const picture = createElement("div", { className: "picture" }, this.#createViewport({ layer }));
      const caption = createElement("figcaption", { innerHTML: layer.title });
      return createElement("figure", {}, caption, picture, createColourBar(layer));
    });
    element.replaceChildren(createElement("div", { className: "tiles" }, ...tiles));
  }

  /** @type {(element: HTMLElement, content: Content & {kind: "overlay"}) => void} */
  #setOverlay(element, { layer, artery, name, choices }) {
    const mask = artery.length ? this.view.createMask() : null;
    if (mask) for (const index of artery) mask[index] = 1;
    this.view.update({ overlay: layer, artery: mask });
    element.replaceChildren(...(layer?.limits ? [createColourBar(layer)] : []));
    const select = findElement(this.root, "[name=overlay]", HTMLSelectElement);
    select.replaceChildren(...choices.map(([value, text]) => new Option(text, value, false, value === name)));
  }

  /** @param {HTMLElement} element */
  async #drawToSize(element) {
    const content = this.#contents.get(element);
    if (!element.clientWidth) return;
    if (content?.kind === "chart") drawChart(element, content);
    if (content?.kind !== "figure") return;
    this.pendingFigureCount++;
    try {
      this.#plotly ??= this.#loadPlotly();
      const plotly = await this.#plotly;
      if (content !== this.#contents.get(element)) return;
      const { data, layout } = JSON.parse(content.json);
      const plot = element.querySelector("div.plot") ?? createElement("div", { className: "plot" });
      element.replaceChildren(plot);
      const size = {
        width: element.clientWidth,
        height: "natural" in element.dataset ? layout.height : element.clientHeight,
      };
      await plotly.react(/** @type {HTMLElement} */ (plot), data, { ...layout, ...size }, content.config);
    } finally {
      this.pendingFigureCount--;
      this.transport.onActivity();
    }
  }

  /** plotly.js is 5 MB, so it is loaded only for the tabs that show the library's figures. */
  async #loadPlotly() {
    const globals = /** @type {{Plotly?: Plotly}} */ (window);
    if (!globals.Plotly) {
      const source = await this.transport.sendRequest("get_plotly", {});
      await import(URL.createObjectURL(new Blob([source ?? ""], { type: "text/javascript" })));
    }
    return /** @type {Plotly} */ (globals.Plotly);
  }
}

/** @param {Layer} layer */
function createColourBar({ limits, palette }) {
  if (!limits) return createElement("div", { className: "bar" });
  const stops = [1, 43, 85, 128, 170, 212, 254].map(
    (index) => `rgb(${palette.subarray(3 * index, 3 * index + 3)})`,
  );
  const gradient = createElement("i");
  gradient.style.background = `linear-gradient(90deg, ${stops})`;
  return createElement("div", { className: "bar" }, limits[0], gradient, limits[1]);
}
