"""safetensors files. They are written as a stream, which the library cannot do, so no rank holds a whole model."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from dfa.basics.arrays import Array
from dfa.basics.files import replacing
from dfa.errors import DfaError

Shapes = Mapping[str, tuple[int, ...]]


def write_tensors(
    path: Path,
    shapes: Shapes,
    dtype: np.dtype,
    metadata: Mapping[str, str],
    parts: Iterable[Array],
    durable: bool = False,
) -> None:
    """`parts` are the tensors' rows, in the order of `shapes`."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": f"F{8 * dtype.itemsize}", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path, durable) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for part in parts:
            file.write(np.ascontiguousarray(part, dtype.newbyteorder("<")).data)


class TensorFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.open("rb").close()  # the system's message for a missing file is clearer than the library's
        try:
            file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise DfaError(f"{path} is damaged, or not a safetensors file: {error}") from None
        self._file = cast(Any, file)  # its methods have no annotations
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self._file.keys()}  # noqa: SIM118

    def require(self, shapes: Shapes) -> None:
        for name, shape in shapes.items():
            if self.shapes.get(name) != shape:
                found = f"has shape {list(self.shapes[name])}" if name in self.shapes else "is missing"
                raise DfaError(f"{self.path}: {name} {found}, and this network needs {list(shape)}")
            if (dtype := self._file.get_slice(name).get_dtype()) not in ("F16", "F32", "F64"):
                raise DfaError(f"{self.path}: {name} is {dtype}, and must be F16, F32 or F64")

    def rows(self, name: str, start: int, stop: int) -> Array:
        rows: Array = self._file.get_slice(name)[start:stop]
        if not np.isfinite(rows).all():
            raise DfaError(f"{self.path}: {name} holds NaN or infinity")
        return rows
