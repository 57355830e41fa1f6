// The messages between the page and panels/controller.py. Typed arrays travel as binary buffers.

export type Voxel = [number, number, number];
/** Pairs of start and length, over flat voxel indices with the first axis fastest. */
export type Runs = ArrayLike<number>;
export type RoiRuns = { name: string; label: number; runs: Runs };
export type Variant = "corrected" | "original";

/** For each request, its parameters and the value of its reply. `NAME` calls `Controller.on_NAME`. */
export interface Requests {
  connect: [{ client_key: string }, null];
  list_files: [object, null];
  open_source: [{ source: string }, null];
  set_setting: [{ name: string; value: string | boolean }, null];
  set_rois: [{ grid_id: number; rois: RoiRuns[] }, null];
  reset_settings: [object, null];
  reanalyse_result: [object, null];
  undo_edit: [object, null];
  redo_edit: [object, null];
  show_panels: [{ names: string[] }, null];
  select_voxel: [{ voxel: Voxel | null }, null];
  select_roi: [{ name: string }, null];
  select_overlay: [{ name: string }, null];
  get_block: [{ variant: Variant; axis: number; index: number }, Uint16Array | null];
  get_plotly: [object, Uint8Array<ArrayBuffer>];
  grow_region: [{ voxel: Voxel }, Runs];
  interpolate_slices: [{ runs: Runs; axis: number }, Runs];
  begin_upload: [{ byte_count: number }, number];
  upload_chunk: [{ batch: number; name: string; data: Uint8Array }, null];
  finish_upload: [{ batch: number }, null];
  delete_uploads: [object, null];
  download_file: [{ name: string }, Uint8Array<ArrayBuffer>];
  add_visit: [{ source: string }, null];
  remove_visit: [{ index: number }, null];
  select_visit_roi: [{ name: string }, null];
  filter_cohort: [{ code: string }, null];
  step_cohort: [{ step: number }, null];
}

/** How the slices across voxel axis `through` are displayed. */
export interface Plane {
  name: string;
  across: number;
  down: number;
  through: number;
  /** The voxel axes that are displayed backwards. */
  reversed: number[];
  /** Left, right, top and bottom; empty where the orientation is unknown. */
  labels: string[];
}

export interface Grid {
  /** Changes with the scan. */
  id: number;
  /** Changes with the voxel values, as after motion correction. */
  image_id: number;
  shape: Voxel;
  voxel_mm: Voxel;
  /** The acquired plane comes first. */
  planes: Plane[];
  frame_count: number;
  times_s: number[] | null;
  initial_frame: number;
  /** Black and white, in the units of a block. */
  window: [number, number];
}

/** A palette image over a box of voxels. Index 0 is transparent, and 255 marks an excluded voxel. */
export interface Layer {
  title: string;
  start: Voxel;
  size: Voxel;
  indices: Uint8Array;
  /** 256 RGB triples. */
  palette: Uint8Array;
  /** The labels of the colour bar's ends. */
  limits: [string, string] | null;
}

export interface Series {
  name: string;
  x: Float32Array;
  y: Float32Array;
  colour: string;
  style: "line" | "dashed" | "dots" | "marker";
}

export type Chart = { kind: "chart"; series: Series[]; x_title: string; y_title: string; legend: boolean };

export interface Hull {
  kind: "hull";
  /** Coordinates are rows of x, y and z; z is 0 in a flat hull. */
  points: Float32Array;
  centres: Float32Array;
  corners: Float32Array;
  /** Each point's flat voxel index, and its largest compartment. */
  voxels: Uint32Array;
  compartments: Uint8Array;
  names: string[];
  colours: string[];
}

export type Content =
  | { kind: "html"; html: string }
  | { kind: "tiles"; layers: Layer[] }
  | { kind: "overlay"; layer: Layer | null; artery: Uint32Array; name: string; choices: [string, string][] }
  | { kind: "figure"; json: string; config: object }
  | Chart
  | Hull;

export type Entry = { value: string; label: string; kind: string };

/** What Python sends, by `type`. */
export interface Messages {
  reply: { id: number; ok: boolean; value: unknown };
  page: { html: string };
  files: { entries: Entry[] };
  state: {
    values: Record<string, string | number | boolean | null>;
    can_undo: boolean;
    can_redo: boolean;
    /** A saved result is read-only. */
    is_saved: boolean;
    status: "computing" | "ready" | "failed";
  };
  grid: { grid: Grid | null };
  rois: { rois: RoiRuns[] };
  panels: { contents: Record<string, Content> };
  progress: { text: string; fraction: number | null };
  alert: { text: string; severity: "info" | "error"; settings: string[] };
}

/** The part of anywidget's model that the client uses. */
export interface Model {
  get(name: "modules"): Record<string, string>;
  send(content: unknown, callbacks: undefined, buffers: ArrayBufferLike[]): void;
  on(event: "msg:custom", listener: (content: unknown, buffers: DataView[]) => void): void;
  off(event: "msg:custom", listener: (content: unknown, buffers: DataView[]) => void): void;
}

export interface Plotly {
  react(element: HTMLElement, data: unknown, layout: object, config: object): Promise<unknown>;
  purge(element: HTMLElement): void;
}
