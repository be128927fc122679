"""The ``cassi-fast`` command. Modules here import torch only inside a command, so that ``--help`` is quick."""

import atexit
import gc
import sys
import traceback
from collections.abc import Sequence

import typer

from . import commands, info, tune, view
from .console import report_error

COMMANDS = (
    commands.demo,
    commands.reconstruct,
    commands.calibrate,
    commands.simulate,
    commands.evaluate,
    commands.convert,
    view.view,
    info.info,
    tune.tune,
)
TORCH_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # on a CPU the error has no class of its own


def _application(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        help="Recover spectral cubes from the frames of a coded-aperture snapshot spectral imager (CASSI).",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in COMMANDS:
        app.command()(command)
    if not any(command.__name__ in arguments[:1] for command in COMMANDS):
        from .train import train  # its many flags take time to build, which the other commands are spared

        app.command()(train)
    return app


def _comes_from_own_network(error: BaseException) -> bool:
    """Then it is no bad input but a fault in the user's code, and they need its traceback."""
    return any(
        hasattr(frame.f_locals.get("self"), "register_forward_hook")
        and not frame.f_globals["__name__"].startswith(("cassi_fast.", "torch."))
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line; bad input ends it with one line and status 1."""
    atexit.register(gc.freeze)  # spares the exit from searching all of torch's and matplotlib's objects for cycles
    try:
        _application(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="cassi-fast")
    except (ValueError, TypeError, OSError, ImportError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in TORCH_OUT_OF_MEMORY):
            raise
        if _comes_from_own_network(error):
            raise
        report_error(error)
        raise SystemExit(1) from error
