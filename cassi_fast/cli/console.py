"""What the commands print."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


def report_error(error: BaseException | str) -> None:
    _print(f"error: {' '.join(str(error).split()) or type(error).__name__}", sys.stderr)


def _print(line: str, stream: TextIO) -> None:
    """A file's name need not be text that the stream can take. One write keeps the lines of threads apart."""
    encoding = stream.encoding or "utf-8"
    stream.write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    stream.flush()


class _Printer(logging.Handler):
    def __init__(self, stderr: bool) -> None:
        super().__init__()
        self.stderr = stderr

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            report_error(record.getMessage())
        else:  # the streams are looked up each time, since a progress bar replaces them
            _print(record.getMessage(), sys.stderr if self.stderr else sys.stdout)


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
