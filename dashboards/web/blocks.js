// The scan's voxel values, cached as blocks: the 4-D series with one axis fixed.
// A frame's block serves every slice and plane, and a slice's block serves every frame.

/** @import { Grid, Variant } from "./messages.js" */
/** @import { Slice } from "./raster.js" */
/** @import { Transport } from "./transport.js" */
/** @typedef {{variant: Variant, axis: number, index: number}} BlockKey */
/** @typedef {{values: Uint16Array, offset: number, across: number, down: number, isExact: boolean}} Pixels */

const FRAME_AXIS = 3;
const MAX_CACHE_BYTES = 256e6;

export class BlockCache {
  /** @type {(BlockKey & {values: Uint16Array})[]} Most recently used first. */
  #blocks = [];
  #isLoading = false;
  #isUnavailable = false;

  /**
   * @param {Transport} transport
   * @param {Grid} grid
   * @param {() => void} onLoad
   */
  constructor(transport, grid, onLoad) {
    this.transport = transport;
    this.grid = grid;
    this.onLoad = onLoad;
  }

  /**
   * The pixels of `slice` in `frame`. While they load, another frame of the same slice stands in.
   * @param {Variant} variant
   * @param {Slice} slice
   * @param {number} frame
   * @param {boolean} isFrameChanging Load the slice's block, so that the next frames need no request.
   * @returns {Pixels | null}
   */
  getPixels(variant, { plane, index }, frame, isFrameChanging) {
    const frameKey = { variant, axis: FRAME_AXIS, index: frame };
    const sliceKey = { variant, axis: plane.through, index };
    const exact = this.#findBlock(frameKey) ?? this.#findBlock(sliceKey);
    const requiredKey = isFrameChanging ? sliceKey : frameKey;
    if (!(isFrameChanging && exact)) this.#loadBlock(requiredKey);
    const block = exact ?? this.#blocks.find((each) => each.variant === variant && each.axis === FRAME_AXIS);
    if (!block) return null;
    let size = 1;
    const strides = [...this.grid.shape, this.grid.frame_count].map((length, axis) => {
      if (axis === block.axis) return 0;
      size *= length;
      return size / length;
    });
    return {
      values: block.values,
      offset: index * strides[plane.through] + frame * strides[FRAME_AXIS],
      across: strides[plane.across],
      down: strides[plane.down],
      isExact: Boolean(exact),
    };
  }

  /** @param {BlockKey} key */
  #findBlock({ variant, axis, index }) {
    const position = this.#blocks.findIndex(
      (b) => b.variant === variant && b.axis === axis && b.index === index,
    );
    if (position < 0) return undefined;
    this.#blocks.unshift(...this.#blocks.splice(position, 1));
    return this.#blocks[0];
  }

  /**
   * One request is pending at a time; the repaint that follows it requests whatever is missing by then.
   * @param {BlockKey} key
   */
  async #loadBlock(key) {
    if (this.#isLoading || this.#isUnavailable || this.#findBlock(key)) return;
    this.#isLoading = true;
    const values = await this.transport.sendRequest("get_block", key);
    this.#isLoading = false;
    this.#isUnavailable = !values;
    if (!values) return;
    let byteCount = 0;
    this.#blocks = [{ ...key, values }, ...this.#blocks].filter((block, position) => {
      byteCount += block.values.byteLength;
      return byteCount <= MAX_CACHE_BYTES || position < 4; // or two large blocks would evict each other
    });
    this.onLoad();
  }
}
