// Typed access to the page's elements.

/**
 * The first element that matches `selector`.
 * @template {Element} T
 * @param {ParentNode} parent
 * @param {string} selector
 * @param {new () => T} type
 */
export function findElement(parent, selector, type) {
  const element = parent.querySelector(selector);
  if (element instanceof type) return element;
  throw new TypeError(`No ${type.name} matches ${selector}.`);
}

/** @type {(parent: ParentNode, selector: string) => HTMLElement[]} */
export const findElements = (parent, selector) => Array.from(parent.querySelectorAll(selector));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {(Node | string)[]} children
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/**
 * Clear `canvas` at its displayed size, and return a context whose unit is the CSS pixel.
 * @param {HTMLCanvasElement} canvas
 */
export function resetCanvas(canvas) {
  canvas.width = Math.round(canvas.clientWidth * devicePixelRatio);
  canvas.height = Math.round(canvas.clientHeight * devicePixelRatio);
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "11px system-ui, sans-serif";
  context.textAlign = "center";
  context.textBaseline = "middle";
  return context;
}

/** @type {(element: Element, event: MouseEvent) => [number, number]} */
export function getPointerPosition(element, { clientX, clientY }) {
  const { left, top } = element.getBoundingClientRect();
  return [clientX - left, clientY - top];
}

/**
 * Call `onMove` until the pointer is released or cancelled, and then `onEnd`.
 * @param {(event: PointerEvent) => void} onMove
 * @param {() => void} onEnd
 */
export function trackDrag(onMove, onEnd = () => {}) {
  const controller = new AbortController();
  const endDrag = () => {
    controller.abort();
    onEnd();
  };
  window.addEventListener("pointermove", onMove, { signal: controller.signal });
  window.addEventListener("pointerup", endDrag, { signal: controller.signal });
  window.addEventListener("pointercancel", endDrag, { signal: controller.signal });
}

/** @type {(value: number, low: number, high: number) => number} */
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
