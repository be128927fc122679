"""Each module has ``cases(device, compiled)``, which maps a piece of work's name to the function that measures it.

``compiled`` says whether ``torch.compile`` takes part.
"""

from collections.abc import Callable

from benchmarks.timing import Comparison

Cases = dict[str, Callable[[str], Comparison]]
