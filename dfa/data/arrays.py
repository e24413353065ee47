"""NumPy's own files."""

import re
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np

from dfa.basics import machine
from dfa.basics.arrays import Array
from dfa.data.samples import Samples, Splits
from dfa.errors import DfaError

_DAMAGE = (
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    NotImplementedError,
    RuntimeError,
    TokenError,
    SyntaxError,
)


def read_npz(path: Path) -> Splits:
    """Arrays named as Keras names them: x_train, y_train, x_test and y_test."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            machine.require_memory(sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()), str(path))
            names = {name.lower(): name for name in archive.files}
            arrays = {key: np.asarray(archive[name]) for key, name in names.items() if key[:2] in ("x_", "y_")}
    except (*_DAMAGE, OSError) as error:
        if "allow_pickle" in str(error):
            raise DfaError(f"{path} holds Python objects, which are never loaded. Save numbers or strings") from None
        raise DfaError(f"{path} is not a readable .npz file: {error}") from None
    if not {"x_train", "x_test"} & arrays.keys():
        raise DfaError(f"{path} must hold x_train and y_train, but holds {', '.join(names.values()) or 'nothing'}")
    return Splits(
        *(
            Samples(f"{path} (x_{split})", arrays[f"x_{split}"], arrays.get(f"y_{split}"))
            if f"x_{split}" in arrays
            else None
            for split in ("train", "test")
        )
    )


def read_npy(path: Path) -> Samples:
    """The inputs stay on the disk. The targets are in the file beside them whose name has y for x, if there is one."""
    partner = re.sub("^[xX]", "y", path.name).lower()
    targets = next((other for other in path.parent.iterdir() if other.name.lower() == partner and other != path), None)
    return Samples(str(path), mapped(path), None if targets is None else np.array(mapped(targets)))


def mapped(path: Path | str) -> Array:
    try:
        return np.lib.format.open_memmap(Path(path).absolute(), "r")
    except (*_DAMAGE, OverflowError) as error:
        raise DfaError(f"{path} is not a readable .npy file of numbers or strings: {error}") from None
