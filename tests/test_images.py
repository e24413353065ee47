"""Images keep all of their bits."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

import dfa
from dfa.data.sources import read_source
from dfa.errors import DfaError

QUICK = {"layers": [8], "epochs": 3, "device": "numpy"}
RANDOM = np.random.default_rng(0)
GREY, COLOUR = RANDOM.random((12, 6, 5)), RANDOM.random((12, 6, 5, 3))


def with_pillow(path, values):
    Image.fromarray(values).save(path)


def as_png(path, values):
    path.write_bytes(imagecodecs.png_encode(values))


def as_planes(path, values):
    tifffile.imwrite(path, np.moveaxis(values, -1, 0), photometric="rgb", planarconfig="separate", compression="lzw")


def folder_of(images, suffix=".tif", save=tifffile.imwrite, name="images"):
    for number, values in enumerate(images):
        path = Path(name, "ab"[2 * number // len(images)], f"{number:02}{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        save(path, values)
    return name


KINDS = {
    "12 bits in a PNG": ((GREY * 4095).astype(np.uint16), ".png", with_pillow),
    "16-bit PGM": ((GREY * 65535).astype(np.uint16), ".pgm", with_pillow),
    "big-endian": ((GREY * 200).astype(">u2"), ".tif", with_pillow),
    "signed 16 bits": ((GREY * 2000 - 1000).astype(np.int16), ".tif", tifffile.imwrite),
    "signed 32 bits": ((GREY * 1e6 - 5e5).astype(np.int32), ".tif", with_pillow),
    "unsigned 32 bits": ((GREY * 4e9).astype(np.uint32), ".tif", tifffile.imwrite),
    "floats": ((GREY - 0.5).astype(np.float32), ".tif", with_pillow),
    "doubles": (GREY * 1e4, ".tif", tifffile.imwrite),
    "colour PNG": ((COLOUR * 1023).astype(np.uint16), ".png", as_png),
    "colour TIFF": ((COLOUR * 1023).astype(np.uint16), ".tif", as_planes),
    "colour floats": (COLOUR.astype(np.float32), ".tif", as_planes),
}


@pytest.mark.parametrize("kind", KINDS)
def test_deep_images_are_read_whole(kind):
    images, suffix, save = KINDS[kind]
    found = read_source(folder_of(images, suffix, save)).train.inputs
    assert found.shape == (12, 6, 5, 3 if "colour" in kind else 1)
    np.testing.assert_allclose(found.reshape(images.shape), images, rtol=1e-6)
    assert read_source("images", (3, 3)).train.inputs.std() > 0.2 * images.std()


def test_a_model_of_bytes_takes_16_bits_but_not_floats():
    images = (GREY * 255).astype(np.uint8)
    model = dfa.fit(folder_of(images, ".png", with_pillow), **QUICK)
    deeper = folder_of(images.astype(np.uint16) * 257, name="deeper")
    np.testing.assert_array_equal(model.outputs(deeper), model.outputs("images"))
    with pytest.raises(DfaError, match="float images, and the model was trained on 8-bit"):
        model.predict(folder_of(GREY, name="floats"))


def test_floats_among_bytes_and_missing_values_are_refused():
    folder_of((GREY * 255).astype(np.uint8))
    tifffile.imwrite("images/b/99.tif", GREY[0])
    with pytest.raises(DfaError, match="float images, such as images/b/99.tif"):
        read_source("images")
    tifffile.imwrite("images/b/99.tif", GREY[0] * np.nan)
    with pytest.raises(DfaError, match="99.tif.*NaN"):
        read_source("images")


def test_16_bits_mean_the_same_in_a_file_as_in_an_array():
    images = (GREY * 255).astype(np.uint8).astype(np.uint16) * 257
    for model in dfa.fit(folder_of(images), **QUICK), dfa.fit(images, np.arange(12) // 6, **QUICK):
        np.testing.assert_array_equal(model.outputs("images"), model.outputs(images))
    with_pillow(Path("images/a/00.tif"), (images[0] // 257).astype(np.uint8))
    np.testing.assert_array_equal(read_source("images").train.inputs[..., 0], images)
