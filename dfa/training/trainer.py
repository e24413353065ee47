"""Trains, and writes the run folder."""

from contextlib import suppress
from typing import Any

import numpy as np

from dfa.config.settings import Settings
from dfa.config.sources import as_toml
from dfa.errors import SharedError, explain
from dfa.parallel.world import World
from dfa.runs.folder import ERROR, MODEL, RunFolder
from dfa.runs.model_file import save_model
from dfa.training.console import Console
from dfa.training.loop import Loop
from dfa.training.run import Run
from dfa.training.summary import summarise


def train(world: World, settings: Settings, console: Console) -> dict[str, Any]:
    world.attempt(lambda: RunFolder.check_free(settings.out), [0])
    run = Run.build(world, settings, console)
    folder = world.from_root(lambda: RunFolder.create(settings.out, settings.rule, as_toml(run.settings)))
    try:
        console.header(run)
        loop = Loop(run, folder, console)
        loop.train()
        test = loop.evaluate(run.data.test, np.arange(run.data.test.rows, dtype=np.int32))
        save_model(run.worker, run.description, folder.path / MODEL, durable=True)
        summary = summarise(run, loop, test)
        world.attempt(lambda: folder.write_summary(summary), [0])
    except Exception as error:
        if world.rank == 0 or not isinstance(error, SharedError):
            with suppress(OSError):  # the folder may be on another host, or the disk full
                (folder.path / ERROR).write_text(f"rank {world.rank}: {type(error).__name__}: {explain(error)}\n")
        raise
    console.summary(summary)
    console.say(f"saved in {folder.path}")
    return summary
