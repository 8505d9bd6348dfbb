"""The folder that keeps generated code between processes.

What lies there gets executed, so only a folder that no other user can change is used. Entries
appear atomically, which makes it safe for any number of processes to fill it at once.
"""

import atexit
import os
import shutil
import stat
import tempfile
import warnings
from functools import cache
from pathlib import Path

from attnfuse.kernels.lowering import Unavailable

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def folder() -> Path:
    """The cache, or a temporary folder if it cannot be made or trusted."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    wanted = os.environ.get("ATTNFUSE_CACHE_DIR") or os.path.join(home, "attnfuse")
    try:
        os.makedirs(wanted, mode=0o700, exist_ok=True)
        path = Path(wanted).resolve()
        if _is_private(path) and (not _has_owners() or all(map(_holds_safely, path.parents))):
            return path
        _warn(wanted, "other users can change it" if _has_owners() else "it is not in your home")
    except OSError as error:
        _warn(wanted, error.strerror)
    return _temporary()


def lookup(name: str) -> Path | None:
    """An entry, if it exists and only this user or root can have written it. It may be damaged."""
    path = folder() / name
    return path if _is_private(path) and path.is_file() else None


def names(prefix: str) -> list[str]:
    return sorted(path.name for path in folder().glob(f"{prefix}*"))


def copy_to(place: Path, entry: Path) -> Path:
    """Put an entry in another cache."""
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    return _write(place / entry.name, entry.read_bytes())


def store(name: str, content: bytes) -> Path:
    """A file with this name and content, in the cache unless that is read-only or full."""
    place = folder()
    try:
        return _write(place / name, content)
    except OSError as error:
        _warn(str(place), error.strerror)
    try:
        return _write(_temporary() / name, content)
    except OSError as error:
        raise Unavailable(_nowhere(error)) from error


def _write(path: Path, content: bytes) -> Path:
    if _is_private(path) and path.read_bytes() == content:
        return path
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    return path


def _has_owners() -> bool:
    """Windows has access lists in place of owners and modes. They keep a user's home private."""
    return hasattr(os, "geteuid")


def _is_private(path: Path) -> bool:
    try:
        status = path.lstat()
    except OSError:
        return False
    if not _has_owners():
        return path.resolve().is_relative_to(Path(os.path.expanduser("~")).resolve())
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & _OTHERS_WRITE


def _holds_safely(parent: Path) -> bool:
    """Whether no stranger can swap what this folder holds. In a sticky one, only owners can."""
    status = parent.stat()
    # A group of the user's own is the default on many systems.
    own_group = status.st_gid == os.getegid() == os.geteuid()
    writable = status.st_mode & (stat.S_IWOTH if own_group else _OTHERS_WRITE)
    sticky = bool(status.st_mode & stat.S_ISVTX)
    return status.st_uid in (0, os.geteuid()) and (sticky or not writable)


@cache
def _temporary() -> Path:
    try:
        path = Path(tempfile.mkdtemp(prefix="attnfuse-"))
    except OSError as error:
        raise Unavailable(_nowhere(error)) from error
    owner = os.getpid()  # a forked child must leave its parent's folder alone

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:
            shutil.rmtree(path, ignore_errors=True)

    return path


def _nowhere(error: OSError) -> str:
    return f"generated code cannot be saved ({error}): set ATTNFUSE_CACHE_DIR to a private folder"


@cache
def _warn(place: str, reason: str | None) -> None:
    warnings.warn(
        f"attnfuse: kernels are not kept in {place} ({reason}), so each process builds its own. "
        "Set ATTNFUSE_CACHE_DIR to a private, writable folder.",
        RuntimeWarning,
        stacklevel=2,
    )
