"""A trained model, in memory."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dfa.basics.arrays import Array
from dfa.config.settings import Settings
from dfa.data.dataset import Arrays
from dfa.data.in_memory import read_object
from dfa.data.preparation import labelled
from dfa.data.samples import Samples
from dfa.data.table import Table
from dfa.data.text import windows_of
from dfa.errors import DfaError
from dfa.network import Slice
from dfa.parallel.world import World
from dfa.runs.description import Description
from dfa.runs.model_file import ModelFile
from dfa.runs.tensor_file import write_tensors
from dfa.serving.onnx_file import write_onnx
from dfa.serving.predictor import Predictor
from dfa.serving.sampling import continuation

Data = ArrayLike | Path
"""An array with a sample along its first axis, a data frame, or anything that --data takes."""
_BYTES = np.dtype(np.uint8)
_OTHER_FORMATS = {".pt", ".pth", ".pkl", ".pickle", ".joblib", ".h5", ".keras", ".npz", ".npy", ".json", ".csv"}


@dataclass(eq=False)
class Model:
    """It predicts in the calling process. Threads that share it take turns."""

    description: Description
    tensors: dict[str, Array] = field(repr=False)
    """Named as in the model file: layers.0.weight and so on."""
    settings: Settings = field(default_factory=Settings, repr=False)
    """Its device and threads are used for predicting."""
    metrics: list[dict[str, float]] = field(default_factory=list, repr=False)
    summary: dict[str, Any] = field(default_factory=dict, repr=False)
    """These two are those of the run, if the model comes from `fit`."""

    @staticmethod
    def read(source: str | Path) -> Model:
        file = ModelFile(source)
        description = file.description()
        file.require(file.shapes)
        return Model(description, {name: file.rows(name, 0, shape[0]) for name, shape in file.shapes.items() if shape})

    def __repr__(self) -> str:
        return f"Model({self.description.network})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_predictors", "_single_shapes")}

    @property
    def labels(self) -> list[Any] | None:
        """The classes, in the order of `predict_proba`'s columns. None for regression."""
        return self.description.encoding.targets.labels

    def predict(self, data: Data) -> Array:
        """Labels, or quantities in their own units."""
        predictions = self.description.encoding.targets.decode(self._run(data, self.description.answers))
        return predictions[:, 0] if predictions.shape[1:] == (1,) else predictions

    def predict_proba(self, data: Data) -> Array:
        return self._run(data, self.description.probabilities)

    def score(self, data: Data, targets: ArrayLike | None = None) -> float:
        """Accuracy, or R² for regression. A table or file may bring its own targets."""
        encoding = self.description.encoding
        samples, coding = labelled(self._read(data, targets), encoding, []), encoding.targets
        if encoding.tokens:
            if samples.targets is None:
                raise DfaError("the data has no targets")
            return float(np.mean(self._run(samples.inputs, self.description.answers) == samples.targets))
        score = coding.score(self._run(samples.inputs, self.description.answers), coding.encode(samples))
        return score["accuracy" if self.labels else "r2"]

    def generate(
        self, prompt: str = "", length: int = 500, temperature: float = 0.8, top_k: int | None = None, seed: int = 0
    ) -> str:
        """A language model's prompt, with `length` more characters. A temperature of 0 takes the likeliest."""
        more = continuation(self.description, self._predictor.single, prompt, length, temperature, top_k, seed)
        return prompt + "".join(more)

    def features(self, data: Data) -> Array:
        """The numbers that a table's rows or strokes become before scaling: what an exported model takes."""
        return np.asarray(self._samples(data).inputs, self.description.encoding.raw_type)

    def outputs(self, data: Data) -> Array:
        """The output layer's values."""
        return self._run(data, self.description.activated)

    def save(self, path: str | Path) -> None:
        """As safetensors, which `dfa.load` reads, or as ONNX if the name ends in .onnx."""
        suffix = Path(path).suffix.lower()
        if suffix == ".onnx":
            write_onnx(self.description, self.tensors, Path(path))
            return
        if suffix in _OTHER_FORMATS:
            raise DfaError(f"a model cannot be saved as {suffix}. Name the file .safetensors, or .onnx to export it")
        shapes = {name: values.shape for name, values in self.tensors.items()}
        write_tensors(
            Path(path),
            shapes,
            np.dtype(self.description.precision),
            self.description.metadata,
            self.tensors.values(),
            durable=True,
        )

    def _run(self, data: Data, finish: Callable[[Array], Array]) -> Array:
        """What `finish` makes of the output layer's sums."""
        if type(data) is np.ndarray and data.shape in self._single_shapes:
            if data.dtype is _BYTES and self._bounds is None:
                return finish(self._predictor.single(data))
            if data.dtype.kind in "uf":
                return finish(self._predictor.single(self._lone_sample(data)))
        samples = self._samples(data)
        arrays = Arrays(len(samples), self.description.encoding.inputs(samples, self.description.precision))
        return np.asarray(self._predictor.run(arrays, finish))

    def _lone_sample(self, data: Array) -> Array:
        """As `Encoding.inputs` would give it, with as little work as possible."""
        bounds = self._bounds
        sample = _finite(data.astype(self.description.precision, copy=False))
        return sample if bounds is None else np.minimum(np.maximum(sample.ravel(), bounds[0]), bounds[1])

    @cached_property
    def _bounds(self) -> tuple[Array, ...] | None:
        bounds = self.description.encoding.device_bounds
        return None if bounds is None else tuple(bounds.astype(self.description.precision))

    def _samples(self, data: Data) -> Samples:
        return self.description.encoding.samples(self._read(data, None))

    def _read(self, data: Data, targets: ArrayLike | None) -> Samples | Table:
        if self.description.encoding.tokens:
            return windows_of(data, targets, self.description.encoding)
        if not isinstance(data, str | Path):
            return read_object("the data", data, targets)
        train, test = self.description.encoding.read(str(data))
        read = train if test is None else test
        assert read is not None
        return read if targets is None else replace(read, targets=np.asarray(targets))

    @cached_property
    def _single_shapes(self) -> set[tuple[int, ...]]:
        encoding = self.description.encoding
        return (
            {(1, *encoding.shape), (1, encoding.features)}
            if encoding.takes_raw_inputs and not encoding.tokens
            else set()
        )

    @cached_property
    def _predictors(self) -> dict[int, Predictor]:
        """By process, since a fork cannot use its parent's device."""
        return {}

    @property
    def _predictor(self) -> Predictor:
        process = os.getpid()
        if process not in self._predictors:
            tensors = partial(_rows, self.tensors)
            self._predictors[process] = Predictor(World(), tensors, self.description, self.settings, print)
        return self._predictors[process]


def _rows(tensors: dict[str, Array], name: str, piece: Slice) -> Array:
    return tensors[f"layers.{piece.layer}.{name}"][piece.start : piece.stop]


def _finite(sample: Array) -> Array:
    if not np.isfinite(sample).all():
        raise DfaError("the data: the inputs hold NaN or infinity")
    return sample
