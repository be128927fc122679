"""The ``cassi-fast`` command. Modules here import torch only inside a command, so that ``--help`` is quick."""

import atexit
import gc
from collections.abc import Sequence

import typer

from . import commands, info, train
from .console import report_error

app = typer.Typer(
    help="Recover spectral cubes from the frames of a coded-aperture snapshot spectral imager (CASSI).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (commands.demo, commands.reconstruct, commands.simulate, commands.evaluate, commands.convert):
    app.command()(command)
app.command()(train.train)
app.command()(info.info)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line; bad input ends it with one line and status 1."""
    atexit.register(gc.freeze)  # spares the exit from searching all of torch's and matplotlib's objects for cycles
    try:
        app(arguments, prog_name="cassi-fast")
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        report_error(error)
        raise SystemExit(1) from error
