// Curves as SVG. These redraw on every click, which plotly.js is too slow for.

import { createElement } from "./dom.js";

/** @import { Chart } from "./messages.js" */

/**
 * About `count` round values from `low` to `high`.
 * @type {(low: number, high: number, count: number) => number[]}
 */
export function computeTicks(low, high, count) {
  const minimumStep = (high - low) / Math.max(count, 2);
  const power = 10 ** Math.floor(Math.log10(minimumStep));
  const step = power * ([1, 2, 5].find((factor) => factor * power >= minimumStep) ?? 10);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => Number(((first + index) * step).toPrecision(10)));
}

/** @type {(arrays: Float32Array[], margin: number, ...included: number[]) => [number, number]} */
function computeRange(arrays, margin, ...included) {
  const values = [...included, ...arrays.flatMap((array) => [...array].filter(Number.isFinite))];
  const [low, high] = [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const padding = margin * (high - low) || 1;
  return [low - padding, high + padding];
}

/** @type {(parent: Element, tag: string, attributes: object, text?: string) => SVGElement} */
function appendShape(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  return Object.assign(shape, { textContent: text });
}

/** @type {(element: HTMLElement, chart: Chart) => void} */
export function drawChart(element, { series, x_title, y_title, legend }) {
  const keys = series.map(({ name, colour, style }) => {
    const key = createElement("span", { className: `key ${style}` });
    key.style.color = colour;
    return createElement("span", {}, key, name);
  });
  element.replaceChildren(createElement("div", { className: "chart-legend" }, ...(legend ? keys : [])));
  const width = element.clientWidth;
  const height = element.clientHeight - (element.firstElementChild?.clientHeight ?? 0);
  const svg = appendShape(element, "svg", {
    class: "chart",
    width,
    height,
    role: "img",
    "aria-label": y_title,
  });
  const [xLow, xHigh] = computeRange(
    series.map(({ x }) => x),
    x_title ? 0.02 : 0.1,
  );
  const [yLow, yHigh] = computeRange(
    series.map(({ y }) => y),
    x_title ? 0.05 : 0.2,
    0,
  );
  const yTicks = x_title ? computeTicks(yLow, yHigh, height / 32) : []; // no x_title: a sparkline
  const left = 19 + 6.5 * Math.max(0, ...yTicks.map((tick) => String(tick).length));
  const bottom = height - (x_title ? 29 : 14);
  /** @type {(x: number) => number} */
  const scaleX = (x) => left + ((x - xLow) / (xHigh - xLow)) * (width - left - 10);
  /** @type {(y: number) => number} */
  const scaleY = (y) => bottom - ((y - yLow) / (yHigh - yLow)) * (bottom - 4);

  for (const tick of yTicks) {
    appendShape(svg, "path", { class: tick ? "grid" : "axis", d: `M${left} ${scaleY(tick)}H${width - 10}` });
    appendShape(svg, "text", { x: left - 3, y: scaleY(tick) + 4, class: "end" }, String(tick));
  }
  for (const tick of x_title ? computeTicks(xLow, xHigh, width / 50) : series[0].x) {
    appendShape(svg, "path", { class: "grid", d: `M${scaleX(tick)} 4V${bottom}` });
    appendShape(svg, "text", { x: scaleX(tick), y: bottom + 12 }, String(tick));
  }
  appendShape(svg, "text", { x: (left + width) / 2, y: height - 3 }, x_title);
  appendShape(svg, "text", { transform: `translate(10 ${bottom / 2 + 2}) rotate(-90)` }, y_title);
  for (const { name, x, y, colour, style } of series) {
    const isLine = style === "line" || style === "dashed";
    const commands = Array.from(y, (value, index) => {
      if (!Number.isFinite(value)) return "";
      const position = `${scaleX(x[index]).toFixed(1)} ${scaleY(value).toFixed(1)}`;
      return isLine && Number.isFinite(y[index - 1]) ? `L${position}` : `M${position}h0`;
    });
    const path = appendShape(svg, "path", { class: style, stroke: colour, d: commands.join("") });
    appendShape(path, "title", {}, name);
  }
}
