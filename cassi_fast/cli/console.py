"""What the commands print."""

import sys


def report_error(error: BaseException) -> None:
    print("error:", " ".join(str(error).split()) or type(error).__name__, file=sys.stderr)
