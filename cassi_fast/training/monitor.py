"""Shows how a phase is going: a progress bar, a line per epoch, and TensorBoard's curves and pictures."""

import math
import time
from pathlib import Path
from types import TracebackType
from typing import NoReturn

import numpy as np
import torch
from rich import get_console
from rich.progress import MofNCompleteColumn, Progress, TextColumn
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from cassi_fast import plots

REPORT_SECONDS = 1.0
PICTURES = 4
MOST_SKIPPED_IN_A_ROW = 100


class Monitor:
    """Follows steps ``done`` to ``steps``. With ``folder=None`` it shows nothing, but still notices a lost run."""

    def __init__(self, title: str, folder: Path | None, done: int, steps: int) -> None:
        self._title, self._steps = title, steps
        self._board = SummaryWriter(str(folder), purge_step=done + 1) if folder else None
        columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}")
        self._bar = Progress(
            *columns, disable=not (folder and get_console().is_terminal), transient=True, speed_estimate_period=600
        )
        self._task = self._bar.add_task(title, total=steps, completed=done, loss="")
        self._step, self._rate, self._reported = done, 0.0, time.monotonic()
        self._pending: list[Tensor] = []
        self._epoch_losses: list[float] = []
        self._skipped_in_a_row = 0

    def __enter__(self) -> "Monitor":
        self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._bar.stop()
        if self._board:
            self._board.close()

    def step(self, step: int, loss: Tensor, rate: float) -> None:
        self._step, self._rate = step, rate
        self._pending.append(loss)
        if time.monotonic() - self._reported > REPORT_SECONDS:  # reading a loss makes the host wait for the GPU
            self._report()

    def epoch(self, epoch: int, epochs: int, psnr: float | None) -> None:
        self._report()
        taken = [loss for loss in self._epoch_losses if not math.isnan(loss)]
        if self._epoch_losses and not taken and self._step == self._steps:
            self._give_up()
        line = f"{self._title}, epoch {epoch}/{epochs}: loss {np.mean(taken or [math.nan]):.5f}"
        if psnr is not None:
            line += f", validation {psnr:.2f} dB"
        if skipped := len(self._epoch_losses) - len(taken):
            line += f", {skipped} steps skipped as not finite"
        self._epoch_losses.clear()
        if self._board:
            self._bar.console.print(line, highlight=False, soft_wrap=True)
            if psnr is not None:
                self._board.add_scalar("validation/psnr", psnr, self._step)

    def picture(self, index: int, result: Tensor, truth: Tensor, wavelengths: tuple[float, ...] | None) -> None:
        if self._board and index < PICTURES:
            picture = plots.srgb(torch.cat([result.nan_to_num(), truth], -1), wavelengths)
            self._board.add_image(f"result and truth/{index + 1}", picture, self._step, dataformats="HWC")

    def _give_up(self) -> NoReturn:
        raise ValueError(
            f"expected a finite loss, got none in {self._skipped_in_a_row} steps; lower the rate or use float32"
        )

    def _report(self) -> None:
        losses = torch.stack(self._pending).tolist() if self._pending else []
        self._pending.clear()
        self._reported = time.monotonic()
        self._epoch_losses += losses
        for loss in losses:
            self._skipped_in_a_row = self._skipped_in_a_row + 1 if math.isnan(loss) else 0
        if self._skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            self._give_up()
        self._bar.update(self._task, completed=self._step)
        if self._board and (taken := [loss for loss in losses if not math.isnan(loss)]):
            self._bar.update(self._task, loss=f"loss {np.mean(taken):.5f}")
            self._board.add_scalar("training/loss", np.mean(taken), self._step)
            self._board.add_scalar("training/rate", self._rate, self._step)
