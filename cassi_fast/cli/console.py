"""What the commands print."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def report_error(error: BaseException | str) -> None:
    print("error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)


class _Printer(logging.Handler):
    def __init__(self, stderr: bool) -> None:
        super().__init__()
        self.stderr = stderr

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            report_error(record.getMessage())
        else:  # the streams are looked up each time, since a progress bar replaces them
            print(record.getMessage(), file=sys.stderr if self.stderr else sys.stdout, flush=True)


@contextmanager
def logging_to_terminal(stderr: bool = False) -> Iterator[None]:
    """Print what the workflows report; ``stderr`` keeps the standard output free for data."""
    logger, printer = logging.getLogger("cassi_fast.workflows"), _Printer(stderr)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
