"""The versions and hardware features that this installation uses."""

import platform
from importlib.metadata import version

from threadpoolctl import ThreadpoolController

from fastreg._kernels.dispatch import AVAILABLE_LEVELS, LEVEL
from fastreg._runtime.threads import get_thread_count

_LIBRARIES = ("numpy", "scipy", "scikit-learn", "threadpoolctl", "narwhals")


def show_config() -> None:
    """Print the versions, SIMD level, thread count and BLAS libraries in use.

    The environment variable ``FASTREG_SIMD``, read at import, selects another available level.
    """
    rows = [
        ("fastreg", version("fastreg")),
        ("SIMD level", f"{LEVEL} (available: {', '.join(AVAILABLE_LEVELS)})"),
        ("threads", str(get_thread_count())),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((library, version(library)) for library in _LIBRARIES),
    ]
    for blas in ThreadpoolController().select(user_api="blas").info():
        details = (blas.get(key) for key in ("internal_api", "version", "architecture"))
        rows.append(("BLAS", f"{' '.join(filter(None, details))}, threads: {blas['num_threads']}"))
    for label, value in rows:
        print(f"{label:<15}{value}")
