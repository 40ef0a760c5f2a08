"""Progress bars."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tqdm.auto import tqdm

type Advance = Callable[[int], object]


def ignore_progress(count: int) -> None:
    """The ``Advance`` of no bar."""


_NO_PROGRESS: AbstractContextManager[Advance] = nullcontext(ignore_progress)


def show_progress(
    verbose: bool, title: str, total: int, unit: str
) -> AbstractContextManager[Advance]:
    """A context that gives a function, which any thread may call to advance the bar by a count."""
    return _ProgressBar(title, total, unit) if verbose else _NO_PROGRESS


class _ProgressBar(AbstractContextManager[Advance]):
    def __init__(self, title: str, total: int, unit: str) -> None:
        self._bar: tqdm[Any] = tqdm(desc=title, total=total, unit=unit)
        self._pass_total = total

    def __enter__(self) -> Advance:
        return self._advance

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def _advance(self, count: int) -> None:
        with self._bar.get_lock():
            if self._bar.n + count > self._bar.total:  # a path is solved again on a longer grid
                self._bar.total += self._pass_total
            self._bar.update(count)
