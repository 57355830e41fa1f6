"""Messages for the page. web/transport.js is the other end, and web/messages.d.ts declares their types."""

from typing import Any

import numpy as np

type Message = dict[str, Any]


def extract_buffers(value: Any, buffers: list[memoryview]) -> Any:
    """Return `value` with each array replaced by a reference, and append its bytes to `buffers`."""
    match value:
        case bytes():
            return extract_buffers(np.frombuffer(value, np.uint8), buffers)
        case np.ndarray():
            buffers.append(np.ravel(value).view(np.uint8).data)
            return {"buffer": len(buffers) - 1, "dtype": value.dtype.name}
        case dict():
            return {key: extract_buffers(item, buffers) for key, item in value.items()}
        case list() | tuple():
            return [extract_buffers(item, buffers) for item in value]
    return value
