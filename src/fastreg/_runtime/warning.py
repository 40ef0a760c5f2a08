"""Warnings attributed to the user's code."""

import os
import warnings
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called into the library."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE,))
