"""Picks the reader for a name or a path. Readers load their libraries only when they are needed."""

from collections.abc import Sequence
from pathlib import Path

from dfa.data.arrays import read_npy, read_npz
from dfa.data.cifar import cifar_folder, read_cifar
from dfa.data.idx import idx_files, read_idx_folder
from dfa.data.samples import Samples, Splits
from dfa.errors import DfaError

BUNDLED = Path(__file__).parent / "mnist14.npz"
NAMES = ("mnist14", "mnist", "fashion-mnist", "cifar10")
ARRAYS = "(arrays)"
"""Stands for the data of a run that was given arrays."""
_TEXT_TABLES = (".csv", ".tsv", ".txt", ".data", ".dat", ".tab")


def read_source(
    source: str, image_shape: Sequence[int] | None = None, header: bool | None = None, as_bytes: bool = False
) -> Splits:
    """`as_bytes` keeps only the high byte of a deep image."""
    if source == ARRAYS:
        raise DfaError("this run was given its data as arrays: pass them again, as in dfa.fit(x, y, resume=DIR)")
    if source == "mnist14":
        return read_npz(BUNDLED)
    path = Path(source).expanduser()
    if source in NAMES and not path.is_dir():
        from dfa.data.downloads import fetched

        path = fetched(source)
    if not path.exists():
        raise DfaError(f"{source}: no such file or folder, and not one of {', '.join(NAMES)}")
    return (
        _read_folder(path, image_shape, as_bytes) if path.is_dir() else _read_file(path, image_shape, header, as_bytes)
    )


def is_text_table(source: str) -> bool:
    return source.lower().removesuffix(".gz").endswith(_TEXT_TABLES)


def read_arrays(source: str) -> tuple[Samples, Samples | None]:
    """The training and test samples of a source that is not a table."""
    train, test = read_source(source)
    if not isinstance(train, Samples) or not isinstance(test, Samples | None):
        raise DfaError(f"{source} must hold arrays or images to train on")
    return train, test


def _read_folder(folder: Path, image_shape: Sequence[int] | None, as_bytes: bool) -> Splits:
    if idx_files(folder):
        return read_idx_folder(folder)
    if batches := cifar_folder(folder):
        return read_cifar(batches)
    if arrays := [path for path in sorted(folder.glob("*.npy")) if path.stem.lower() in ("x", "x_train", "x_test")]:
        splits = {"test" if "test" in path.stem.lower() else "train": read_npy(path) for path in arrays}
        return Splits(splits.get("train"), splits.get("test"))
    from dfa.data.images import read_image_folder

    return read_image_folder(folder, image_shape, as_bytes)


def _read_file(path: Path, image_shape: Sequence[int] | None, header: bool | None, as_bytes: bool) -> Splits:
    name = path.name.lower()
    if name.endswith(".npz"):
        return read_npz(path)
    if name.endswith(".npy"):
        return Splits(read_npy(path), None)
    if is_text_table(name) or name.endswith(".parquet"):
        from dfa.data.table_files import read_table

        return Splits(read_table(path, header), None)
    from dfa.data.image_files import SUFFIXES, read_image

    if image_shape and path.suffix.lower() in SUFFIXES:
        pixels, kind = read_image(path, (*image_shape, 1)[:3], as_bytes)
        return Splits(Samples(str(path), pixels[None], None, [path.name], kind), None)
    if name.endswith((".pkl", ".pickle", ".pt", ".pth")) or name.startswith("data_batch"):
        advice = (
            "Pickles can run code and are never loaded: use .npz or .npy files, "
            "or the folder of CIFAR-10's binary version"
        )
    else:
        advice = (
            "Use a table (.csv, .tsv, .parquet), .npz, .npy, or a folder of images, "
            "IDX files or CIFAR-10 batches. Unpack archives, and save spreadsheets as CSV"
        )
    raise DfaError(f"{path} is not a kind of file that can be read. {advice}")
