"""Fills in the settings that depend on the data and the network."""

import math
from dataclasses import replace
from pathlib import Path

from dfa.config.settings import Settings
from dfa.data.encoding import Encoding
from dfa.data.sources import NAMES
from dfa.formulas.optimizers import OPTIMIZERS
from dfa.network import Network

LEAST_SAMPLES_SEEN = 64_000
"""A small data set gets more epochs, so that it sees about 2,000 batches of 32."""


def completed(settings: Settings, network: Network, rows: int) -> Settings:
    return replace(
        settings,
        data=settings.data if settings.data in NAMES else _absolute(settings.data),
        init=settings.init and _absolute(settings.init),
        epochs=settings.epochs or min(1000, max(10, math.ceil(LEAST_SAMPLES_SEEN / rows))),
        lr=settings.lr or (OPTIMIZERS[settings.optimizer].default_rate,),
    )


def network_for(settings: Settings, encoding: Encoding) -> Network:
    return Network.dense(encoding.features, settings.layers, encoding.outputs, settings.activation)


def batch_rows(settings: Settings, rows: int) -> int:
    return rows if settings.batch_size == "full" else min(int(settings.batch_size), rows)


def layer_rates(settings: Settings, network: Network) -> list[float]:
    assert settings.lr
    return list(settings.lr) * (len(network.layers) // len(settings.lr))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())
