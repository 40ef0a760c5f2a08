"""Peers in R, timed inside the interpreter that PEER_RSCRIPT names."""

import json
import os
import shutil
import subprocess
import weakref
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.comparison import Check
from benchmarks.timing import Sample, Sampler

RSCRIPT = os.environ.get("PEER_RSCRIPT") or "Rscript"
R_PACKAGES = ("stats", "fixest", "glmnet", "leaps", "MASS", "mgcv", "quantreg")
"""The packages whose versions the benchmark page lists."""


@dataclass(frozen=True)
class RPeer:
    """A ``Peer`` that evaluates the R source ``code``, whose value is a numeric array.

    ``variables`` holds the arrays and pandas frames that it reads, and ``setup`` runs once before
    it, untimed. The output is flattened in column-major order.
    """

    name: str
    package: str
    code: str
    variables: Mapping[str, Any]
    _: KW_ONLY
    setup: str = ""
    check: Check | None = None
    is_checked: bool = True
    algorithm: str = ""

    @property
    def is_installed(self) -> bool:
        return get_r_version(self.package) is not None

    def create_sampler(self) -> Sampler:
        return _RProcess(self).request_sample


@cache
def get_r_version(package: str) -> str | None:
    """None if R or the package is not installed."""
    if not shutil.which(RSCRIPT):
        return None
    command = [RSCRIPT, "-e", f"cat(format(packageVersion('{package}')))"]
    return subprocess.run(command, capture_output=True, text=True).stdout or None


class _RProcess:
    """One peer's interpreter. It exits when this object is collected."""

    def __init__(self, peer: RPeer) -> None:
        self._name, self._directory = peer.name, TemporaryDirectory()
        self._path = path = Path(self._directory.name)
        variables = {
            name: _write_variable(value, path / name) for name, value in peer.variables.items()
        }
        request = {"variables": variables, "setup": peer.setup, "code": peer.code}
        (path / "request.json").write_text(json.dumps(request))
        command = [RSCRIPT, Path(__file__).with_suffix(".R"), path, peer.package]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        weakref.finalize(self, _stop_process, self._process, self._directory)

    def request_sample(self, duration: float) -> Sample:
        print(duration, file=self._process.stdin, flush=True)
        if "sample done\n" not in self._process.stdout:  # skips the peer's own output
            raise RuntimeError(f"{self._name} failed in {RSCRIPT}; see its standard error.")
        response = np.fromfile(self._path / "response")
        return Sample(response[3:], response[0], response[1], int(response[2]))


def _stop_process(process: subprocess.Popen[str], directory: TemporaryDirectory[str]) -> None:
    process.communicate()
    directory.cleanup()


def _write_variable(value: Any, path: Path) -> dict[str, Any]:
    if isinstance(value, pd.DataFrame):
        columns = {
            name: _write_variable(value[name], path.with_name(f"{path.name}.{index}"))
            for index, name in enumerate(value)
        }
        return {"columns": columns}
    if value.dtype.kind in "biuf":
        entry = {"kind": "number" if value.dtype.kind == "f" else "integer"}
    else:
        kind = "factor" if isinstance(value.dtype, pd.CategoricalDtype) else "text"
        categorical = pd.Categorical(value)
        entry = {"kind": kind, "levels": list(map(str, categorical.categories))}
        value = categorical.codes
    np.asarray(value, dtype=float).T.tofile(path)
    return entry | {"file": path.name, "shape": value.shape}
