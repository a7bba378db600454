"""Where memfit's files go, and how they get there whole."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_MOST_CACHED_BYTES = 256 * 2**20
"""When a cache's folder grows beyond this, the least recently used files are deleted."""


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("MEMFIT_CACHE_DIR") or platformdirs.user_cache_dir("memfit"))


def read_cached(path: Path) -> bytes | None:
    """Returns what `write_cached` stored, or None if the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:32] != _checksum(path, data[32:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return data[32:]


def write_cached(path: Path, data: bytes) -> None:
    """Writes atomically, so that ranks can share the folder. If that fails, nothing is cached."""
    with contextlib.suppress(OSError):
        with replacing(path) as file:
            file.write(_checksum(path, data) + data)
        files = [(entry.stat(), entry.path) for entry in os.scandir(path.parent)]
        total_bytes = 0
        for status, name in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total_bytes += status.st_size
            if total_bytes > _MOST_CACHED_BYTES and name.endswith(path.suffix):
                os.unlink(name)


def _checksum(path: Path, data: bytes) -> bytes:
    """It covers the name, so that a renamed file is not taken for another."""
    return hashlib.sha256(path.name.encode() + data).digest()


def for_rank(path: Path, rank: int | None) -> Path:
    """Adds the rank to the file's name, unless the name has it."""
    if rank is None or str(rank) in re.findall(r"\d+", path.stem):
        return path
    return path.with_stem(f"{path.stem}-rank{rank}")


def _new_draft(path: Path) -> Path:
    if path.exists() and not path.is_file():
        raise OSError(None, "it is a folder" if path.is_dir() else "it is no regular file")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(None, "it is read-only")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".memfit-{os.urandom(6).hex()}.part")
    draft.touch()
    return draft


def check_writable(path: Path) -> None:
    with naming(path):
        _new_draft(Path(os.path.realpath(path))).unlink()


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` if all goes well."""
    path = Path(os.path.realpath(path))
    draft = _new_draft(path)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    with naming(path), draft_of(path) as draft, draft.open("wb") as file:
        yield file


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes an error speak of the file that was asked for, and not of its draft."""
    try:
        yield
    except OSError as error:
        cause = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise type(error)(f"Cannot write {path}: {cause}. Choose another path.") from None
