"""Writes that either finish or leave the old files as they were."""

import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str], *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path of the same name, which becomes ``path`` if the block succeeds.

    Files written beside the temporary path, such as an ENVI header's data, are moved with it.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        try:
            yield Path(folder, path.name)
        except OSError as error:  # NumPy says only how many values it could write, and nobody says where
            if error.errno not in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = error.strerror or f"the disk is full, or a quota is used up ({error})"
            raise OSError(f"could not write {path}: {cause}") from error
        written = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)
        for file in written:
            check_free(path.with_name(file.name), overwrite)
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        for file in written:
            file.replace(path.with_name(file.name))


def check_suffix(path: Path, suffixes: Sequence[str]) -> str:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"expected an output ending in one of {' '.join(suffixes)}, got {path}")
    return path.suffix.lower()


def check_free(path: Path, overwrite: bool) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OSError(f"expected to write {path}, but {folder} is not a folder that can be written to")
    if path.is_dir():
        raise IsADirectoryError(f"expected to write the file {path}, but that is a folder")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; use --overwrite to replace it")
