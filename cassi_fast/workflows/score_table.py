"""Scores per scene, as a table, CSV or JSON."""

import csv
import io
import json
import math
import statistics
from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

FORMAT_VERSION = 1
DECIMALS = {"PSNR": 2, "ERGAS": 2, "SAM": 2, "NIQE": 2, "MUSIQ": 2}
UNITS = {"PSNR": " (dB)", "SAM": " (°)"}


@dataclass(frozen=True)
class Scores:
    """Each scene's scores by name, and the ``variant`` of PSNR and SSIM."""

    scenes: dict[str, dict[str, float]]
    variant: str = "standard"

    @property
    def mean(self) -> dict[str, float]:
        names = next(iter(self.scenes.values()))
        return {name: statistics.fmean(scores[name] for scores in self.scenes.values()) for name in names}

    def _rows(self) -> list[tuple[str, dict[str, float]]]:
        return [*self.scenes.items(), ("mean", self.mean)]

    def table(self) -> Table:
        """For ``rich.print``."""
        caption = None if self.variant == "standard" else f"PSNR and SSIM: {self.variant} variant"
        table = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False, collapse_padding=True)
        table.add_column("scene", overflow="fold")
        for name in self.mean:
            table.add_column(name + UNITS.get(name, ""), justify="right", no_wrap=True)
        for scene, scores in self._rows():
            table.add_row(Text(scene), *(f"{value:.{DECIMALS.get(name, 4)}f}" for name, value in scores.items()))
        return table

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["scene", *self.mean])
        for scene, scores in self._rows():
            is_formula = scene.lstrip().startswith(("=", "+", "-", "@"))  # to a spreadsheet
            writer.writerow([f"'{scene}" if is_formula else scene, *scores.values()])
        return text.getvalue()

    def json(self) -> str:
        def encoded(scores: dict[str, float]) -> dict[str, float | str]:  # JSON has no infinity
            return {name: value if math.isfinite(value) else str(value) for name, value in scores.items()}

        document = {
            "format_version": FORMAT_VERSION,
            "variant": self.variant,
            "scenes": {scene: encoded(scores) for scene, scores in self.scenes.items()},
            "mean": encoded(self.mean),
        }
        return json.dumps(document, indent=2, ensure_ascii=False) + "\n"
