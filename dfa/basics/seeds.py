"""Random numbers that depend on the seed and on what they are for, never on the rank."""

import numpy as np

WEIGHTS, FEEDBACK, SPLIT, SHUFFLE, STEP_DRAWS, WINDOWS = range(6)


def generator(purpose: int, seed: int, *keys: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=(purpose, *keys))))
