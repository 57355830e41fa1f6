// Requests to Python and messages from it; panels/transport.py is the other end.

/** @import { Messages, Model, Requests } from "./messages.js" */

const ARRAY_TYPES = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array };

/**
 * Replace each `{buffer, dtype}` in `value` with a typed array.
 * @type {(value: unknown, buffers: DataView[]) => unknown}
 */
export function decodeArrays(value, buffers) {
  if (Array.isArray(value)) return value.map((item) => decodeArrays(item, buffers));
  if (value === null || typeof value !== "object") return value;
  if ("dtype" in value && "buffer" in value) {
    const { buffer, byteOffset, byteLength } = buffers[Number(value.buffer)];
    // The copy aligns the elements, which may start at any byte of the websocket message.
    const bytes = /** @type {ArrayBuffer} */ (buffer.slice(byteOffset, byteOffset + byteLength));
    return new ARRAY_TYPES[/** @type {keyof typeof ARRAY_TYPES} */ (value.dtype)](bytes);
  }
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, decodeArrays(item, buffers)]));
}

export class Transport {
  /** @type {Map<number, {type: keyof Requests, resolve: (value: unknown) => void}>} */
  #pending = new Map();
  /** @type {Map<string, ((message: never) => void)[]>} */
  #listeners = new Map();
  #lastId = Date.now(); // unique even if a second page uses the same kernel
  #model;
  /** @type {{type: string}[] | null} */ #deferred = null;
  /** When a message last arrived, or a request was sent by an idle page. */
  lastActivityMs = performance.now();
  /** Called whenever the set of pending requests may have changed. */
  onActivity = () => {};

  /**
   * @param {Model} model
   * @param {AbortSignal} signal
   */
  constructor(model, signal) {
    this.#model = model;
    /** @type {Parameters<Model["on"]>[1]} */
    const receiveMessage = (content, buffers) => {
      this.lastActivityMs = performance.now();
      const message = /** @type {{type: string}} */ (decodeArrays(content, buffers));
      if (this.#deferred) this.#deferred.push(message);
      else this.#dispatchMessage(message);
    };
    model.on("msg:custom", receiveMessage);
    signal.addEventListener("abort", () => model.off("msg:custom", receiveMessage));
    this.addListener("reply", ({ id, ok, value }) => {
      this.#pending.get(id)?.resolve(ok ? value : undefined);
      this.#pending.delete(id);
    });
  }

  /** @param {{type: string}} message */
  #dispatchMessage(message) {
    for (const listener of this.#listeners.get(message.type) ?? []) listener(/** @type {never} */ (message));
    this.onActivity();
  }

  /** Queue incoming messages until `resumeMessages`, so that nothing moves under a stroke. */
  deferMessages() {
    this.#deferred ??= [];
  }

  resumeMessages() {
    const messages = this.#deferred ?? [];
    this.#deferred = null;
    for (const message of messages) this.#dispatchMessage(message);
  }

  /**
   * @template {keyof Messages} Type
   * @param {Type} type
   * @param {(message: Messages[Type]) => void} listener
   */
  addListener(type, listener) {
    this.#listeners.set(type, [...(this.#listeners.get(type) ?? []), listener]);
  }

  /**
   * Resolve to the reply, or to undefined if the request failed; Python then sends an alert.
   * @template {keyof Requests} Type
   * @param {Type} type
   * @param {Requests[Type][0] & {data?: Uint8Array}} parameters
   * @returns {Promise<Requests[Type][1] | undefined>}
   */
  sendRequest(type, { data, ...parameters }) {
    const id = ++this.#lastId;
    if (!this.#pending.size) this.lastActivityMs = performance.now();
    const { promise, resolve } = Promise.withResolvers();
    this.#pending.set(id, { type, resolve });
    this.#model.send({ id, type, ...parameters }, undefined, data ? [data.buffer] : []);
    this.onActivity();
    return promise;
  }

  /**
   * Whether a request of one of `types`, or with none given of any type, awaits its reply.
   * @param {(keyof Requests)[]} types
   */
  isPending(...types) {
    return [...this.#pending.values()].some(({ type }) => !types.length || types.includes(type));
  }
}
