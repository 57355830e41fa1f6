// Uploads and downloads.

import { createElement } from "./dom.js";

/** @import { Transport } from "./transport.js" */

const CHUNK_BYTES = 4e6; // Jupyter closes the websocket at a message of 10 MB

/**
 * Send `files` as one batch; Python then gives each a role.
 * @type {(transport: Transport, files: File[], onProgress: (fraction: number) => void) => Promise<void>}
 */
export async function uploadFiles(transport, files, onProgress) {
  const byteCount = files.reduce((sum, file) => sum + file.size, 0);
  const batch = await transport.sendRequest("begin_upload", { byte_count: byteCount });
  if (batch === undefined) return;
  let sentCount = 0;
  for (const file of files) {
    for (let start = 0; start === 0 || start < file.size; start += CHUNK_BYTES) {
      const data = new Uint8Array(await file.slice(start, start + CHUNK_BYTES).arrayBuffer());
      sentCount += data.length;
      onProgress(sentCount / byteCount || 0);
      if ((await transport.sendRequest("upload_chunk", { batch, name: file.name, data })) === undefined)
        return;
    }
  }
  await transport.sendRequest("finish_upload", { batch });
}

/** @type {(transport: Transport, name: string) => Promise<void>} */
export async function downloadFile(transport, name) {
  const data = await transport.sendRequest("download_file", { name });
  if (!data) return;
  const href = URL.createObjectURL(new Blob([data]));
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
