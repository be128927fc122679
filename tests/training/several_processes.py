"""Run by torchrun, with a folder that holds two recipes. One launch serves several runs, since it takes seconds."""

import contextlib
import sys
from pathlib import Path
from unittest.mock import patch

from cassi_fast.ops import replay
from cassi_fast.training import trainer
from cassi_fast.training.processes import joined
from cassi_fast.training.recipe import read_recipe
from tests.graphs import RecordedGraph

folder = Path(sys.argv[1])
ours, own = (read_recipe(folder / f"{name}.toml") for name in ("ours", "own"))
with joined("cpu") as processes, patch.object(trainer, "joined", lambda _: contextlib.nullcontext(processes)):
    trainer.train(ours, folder / "eager")
    RecordedGraph.captured = []
    with patch.object(replay, "CudaGraph", RecordedGraph):
        trainer.train(ours, folder / "replayed")
    assert [graph.replays for graph in RecordedGraph.captured] == [3, 3]

    trainer.train(own, folder / "unbroken")
    with (
        patch.object(trainer.Phase, "_validate", side_effect=KeyboardInterrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        trainer.train(own, folder / "resumed")
    processes.wait()
    trainer.train(own, folder / "resumed")
