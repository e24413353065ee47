"""A peer's whole training script: it loads MNIST, trains, and scores the test set. Prints JSON."""

import json
import sys
from time import perf_counter

from dfa.bench.contestants.base import Task
from dfa.bench.contestants.process import Entry, create
from dfa.bench.workloads import Workload
from dfa.data.sources import read_arrays


def main(library: str, variant: str, recipe: str) -> None:
    settings = json.loads(recipe)
    train, test = read_arrays(settings["data"])
    assert test and train.targets is not None
    batch, rows = settings["batch_size"], len(train) // settings["batch_size"] * settings["batch_size"]
    workload = Workload((784, *settings["layers"], 10), batch, "adam")
    task = Task(
        workload,
        settings["rule"],
        train.inputs[:rows].reshape(rows, -1),
        train.targets[:rows],
        settings["epochs"],
        settings["lr"],
    )
    contestant = create(Entry("", library, variant, 0), task)
    began = perf_counter()
    for epoch in range(task.epochs):
        contestant.epoch(epoch)()
    seconds = perf_counter() - began
    outputs = contestant.predictor(test.inputs.reshape(len(test), -1))()
    print(
        json.dumps({"train_seconds": seconds, "test_accuracy": float((outputs.argmax(axis=1) == test.targets).mean())})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
