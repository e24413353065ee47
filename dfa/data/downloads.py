"""Public data sets by name: downloaded once, and checked against their published sums."""

import hashlib
import http.client
import os
import sys
import tarfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from dfa.basics import machine
from dfa.basics.files import replacing
from dfa.errors import DfaError


class Download(NamedTuple):
    mirrors: tuple[str, ...]
    md5: dict[str, str]


_IDX = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
_MNIST = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
_FASHION = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
DOWNLOADS = {
    "mnist": Download(
        ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"),
        dict(zip(_IDX, _MNIST, strict=True)),
    ),
    "fashion-mnist": Download(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        dict(zip(_IDX, _FASHION, strict=True)),
    ),
    "cifar10": Download(
        ("https://www.cs.toronto.edu/~kriz/", "https://cave.cs.toronto.edu/kriz/"),
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}
_LARGEST = 400 << 20


def fetched(name: str) -> Path:
    """The data set's folder. Files that are already there, packed or not, are used as they are."""
    folder, download = machine.cache_folder() / "data" / name, DOWNLOADS[name]
    folder.mkdir(parents=True, exist_ok=True)
    mirrors = [f"{own.rstrip('/')}/{name}/"] if (own := os.environ.get("DFA_MIRROR")) else download.mirrors
    for file, md5 in download.md5.items():
        path = folder / file
        if (folder / "test_batch.bin").exists() or path.with_suffix("").exists():
            continue
        problems = []
        for mirror in [] if path.exists() else mirrors:
            try:
                _download(mirror + file, path, md5)
                break
            except (OSError, http.client.HTTPException, DfaError) as error:
                problems.append(f"{mirror}: {error}")
        if not path.exists():
            raise DfaError(
                f"could not download {file} ({'; '.join(problems)}). Put {', '.join(download.md5)} in {folder}, "
                "or give --data their folder"
            )
        if file.endswith(".tar.gz"):
            _unpack_batches(path)
    return folder


def _download(url: str, path: Path, md5: str) -> None:
    digest, size = hashlib.md5(usedforsecurity=False), 0
    with urllib.request.urlopen(url, timeout=20) as response, replacing(path) as file:
        total = int(response.headers.get("Content-Length") or 0)
        print(f"download {url}", file=sys.stderr, flush=True)
        while (chunk := response.read(1 << 20)) and size < _LARGEST:
            digest.update(chunk)
            size += file.write(chunk)
            if total and size * 5 // total > (size - len(chunk)) * 5 // total:
                print(f"  ... {size / total:.0%} of {total / 1e6:.1f} MB", file=sys.stderr, flush=True)
        if digest.hexdigest() != md5:
            raise DfaError("its checksum is wrong")


def _unpack_batches(archive: Path) -> None:
    """Only the batches are taken, by their bare names. test_batch.bin comes last, and so marks the job as done."""
    try:
        with tarfile.open(archive) as tar:
            members = [member for member in tar if member.isfile() and member.name.endswith(".bin")]
            for member in sorted(members, key=lambda member: "test_batch" in member.name):
                with replacing(archive.with_name(Path(member.name).name)) as file:
                    file.write(tar.extractfile(member).read())  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError) as error:
        raise DfaError(f"{archive} is damaged ({error}): delete it to download it again") from None
