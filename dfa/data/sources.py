"""Picks the reader for a name or a path."""

from pathlib import Path

from dfa.data.arrays import read_npz
from dfa.data.idx import idx_files, read_idx_folder
from dfa.data.samples import Splits
from dfa.errors import DfaError

BUNDLED = Path(__file__).parent / "mnist14.npz"
NAMES = ("mnist14",)


def read_source(source: str) -> Splits:
    if source == "mnist14":
        return read_npz(BUNDLED)
    path = Path(source).expanduser()
    if not path.exists():
        raise DfaError(f"{source}: no such file or folder, and not one of {', '.join(NAMES)}")
    if path.is_dir():
        if idx_files(path):
            return read_idx_folder(path)
        raise DfaError(f"{path} holds no IDX files, such as train-images-idx3-ubyte.gz")
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    raise DfaError(f"{path} is not a kind of file that can be read: use an .npz file or a folder of IDX files")
