import os
import subprocess
import sys

import scipy
from threadpoolctl import threadpool_limits

from fastreg import show_config
from fastreg._kernels.dispatch import AVAILABLE_LEVELS


def run_show_config(level):
    command = [sys.executable, "-c", "import fastreg; fastreg.show_config()"]
    environment = os.environ | {"FASTREG_SIMD": level}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_reports_versions_and_the_current_thread_limit(capsys):
    with threadpool_limits(1):
        show_config()
    rows = {line[:15].strip(): line[15:] for line in capsys.readouterr().out.splitlines()}
    assert rows["scipy"] == scipy.__version__
    # Apple's Accelerate has no thread limit to follow.
    assert rows["threads"] == ("1" if "BLAS" in rows else str(os.cpu_count()))


def test_environment_variable_sets_simd_level():
    assert f"SIMD level     {AVAILABLE_LEVELS[0]} (" in run_show_config(AVAILABLE_LEVELS[0]).stdout


def test_unknown_simd_level_raises():
    assert "FASTREG_SIMD is 'mmx'" in run_show_config("mmx").stderr
