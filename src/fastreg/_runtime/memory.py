"""Checks that an allocation fits within the process's memory limit, before it is made."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller name, which is empty in cgroup v2.
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def _iter_cgroup_limits() -> Iterator[int]:
    """The limits of this process's Linux control group and its ancestors, in bytes."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controller, group = line.split(":", 2)
            if controller in _LIMIT_FILES:
                for directory in (Path(f".{group}"), *Path(f".{group}").parents):
                    path = _CGROUP_ROOT / controller / directory / _LIMIT_FILES[controller]
                    with suppress(OSError, ValueError):  # not mounted, or "max"
                        yield int(path.read_text())


@cache
def _get_memory_limit() -> int:
    return min([psutil.virtual_memory().total, *_iter_cgroup_limits()])


def fits_in_memory(n_values: float) -> bool:
    """Whether this many float64 values take at most half of the memory limit."""
    return 8 * n_values <= _get_memory_limit() / 2


def require_memory(n_values: float, description: str, remedy: str) -> None:
    if not fits_in_memory(n_values):
        raise MemoryError(
            f"{description} needs {8 * n_values / 1e9:,.1f} GB, which is more than half of the "
            f"{_get_memory_limit() / 1e9:,.1f} GB that this process may use. {remedy}"
        )
