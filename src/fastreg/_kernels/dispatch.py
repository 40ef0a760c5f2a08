"""Choose a SIMD level, and import each kernel's build for that level under its plain name."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from fastreg._kernels.cpu import get_supported_levels

_PACKAGE = "fastreg._kernels."

AVAILABLE_LEVELS = [
    level for level in get_supported_levels() if find_spec(f"{_PACKAGE}rows_{level}")
]
LEVEL = os.environ.get("FASTREG_SIMD") or AVAILABLE_LEVELS[-1]
if LEVEL not in AVAILABLE_LEVELS:
    raise ImportError(
        f"FASTREG_SIMD is {LEVEL!r}, but this build on this processor can run only "
        f"{', '.join(AVAILABLE_LEVELS)}."
    )


class LevelFinder(MetaPathFinder, Loader):
    """Resolves an import or cimport of ``fastreg._kernels.rows`` to, say, ``rows_avx2``."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_kernel = name.startswith(_PACKAGE) and not name.endswith(f"_{LEVEL}")
        return ModuleSpec(name, self) if is_kernel and find_spec(f"{name}_{LEVEL}") else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(f"{module.__name__}_{LEVEL}")
