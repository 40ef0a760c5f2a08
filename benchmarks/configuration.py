"""The installed fastreg's configuration, read through its public API."""

import io
import re
from contextlib import redirect_stdout
from functools import cache


@cache
def read_configuration() -> str:
    from fastreg import show_config  # a gate worker must set sys.path before this import

    with redirect_stdout(io.StringIO()) as output:
        show_config()
    return output.getvalue()


def get_simd_levels() -> tuple[str, str]:
    """The active SIMD level and the best available one."""
    return re.search(r"SIMD level +(\w+) .*\b(\w+)\)", read_configuration()).group(1, 2)
