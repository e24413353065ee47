"""A folder of IDX files, as MNIST is published."""

import math
import re
import struct
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.data.samples import Samples, Splits
from dfa.errors import DfaError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?$", re.IGNORECASE)
_READ_BYTES = 1 << 20


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """Files by (train or test, images or labels). An unpacked file wins over its gzipped twin."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir(), reverse=True):
        if (match := _NAME.search(path.name)) and path.is_file() and not path.name.startswith("."):
            key = "train" if match[1].lower() == "train" else "test", match[2].lower()
            if key in found and found[key].name[: match.start()] != path.name[: match.start()]:
                raise DfaError(f"{folder} mixes data sets ({path.name}, {found[key].name}): give each its own folder")
            found[key] = path
    return found


def read_idx_folder(folder: Path) -> Splits:
    files = idx_files(folder)

    def split(name: str) -> Samples | None:
        images, labels = files.get((name, "images")), files.get((name, "labels"))
        if not images:
            if labels:
                raise DfaError(f"{labels} has no file of images beside it")
            return None
        return Samples(str(images), read_idx(images), read_idx(labels) if labels else None)

    return Splits(split("train"), split("test"))


def read_idx(path: Path) -> Array:
    try:
        with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zeros, code, axes = struct.unpack(">HBB", file.read(4))
            if zeros or code not in _TYPES or not 1 <= axes <= 8:
                raise DfaError(f"{path} is not an IDX file. A failed download may have saved a web page in its place")
            shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_TYPES[code])
            size = math.prod(max(1, length) for length in shape) * dtype.itemsize
            machine.require_memory(size, f"{path}, whose header gives the shape {shape},")
            array = np.empty(shape, dtype)
            raw = array.reshape(-1).view(np.uint8).data
            for start in range(0, len(raw), _READ_BYTES):
                part = raw[start : start + _READ_BYTES]
                if file.readinto(part) < len(part):
                    raise EOFError("it is shorter than its header says")
            if file.read(1):
                raise EOFError("it is longer than its header says")
            return array
    except (EOFError, struct.error, isal_zlib.error, igzip.BadGzipFile) as error:
        raise DfaError(f"{path} is damaged: {error}") from None
