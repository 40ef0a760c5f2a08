"""Peers that do not install beside fastreg, timed in the interpreter that PEER_PYTHON names.

That interpreter runs this module, so it imports neither fastreg nor pytest. Functions reach it
as pickles, so a peer there is a ``functools.partial`` of a function in this module.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.timing import Sample, Sampler, sample_and_wait

ROOT = Path(__file__).parents[1]
PEER_PYTHON = Path(os.environ.get("PEER_PYTHON") or ROOT / ".venv-peers/bin/python")
# The distribution name of each package.
EXTERNAL_PACKAGES = {name: name for name in ("celer", "glum", "pyfixest", "pygam", "skglm")} | {
    "duckdb": "duckdb",
    "polars_ds": "polars-ds",
    "polars_ols": "polars-ols",
    "sklearnex": "scikit-learn-intelex",
    "within": "within-py",
}


def fit_estimator(class_name: str, X: Any, y: Any, module: ModuleType, **parameters: Any) -> Any:
    return getattr(module, class_name)(**parameters).fit(X, y).coef_


def compute_celer_path(
    X: Any, y: Any, module: ModuleType, problem: str = "lasso", **parameters: Any
) -> Any:
    return module.celer_path(X, y, problem, **parameters)[1].T


def compute_skglm_group_path(
    X: Any, y: Any, module: ModuleType, *, alphas: Any, groups: Any, weights: Any, is_logistic: bool
) -> Any:
    """Warm-started fits. A dense X has been centered, or needs no intercept."""
    indices = np.concatenate(groups).astype(np.int32)
    bounds = np.cumsum([0, *map(len, groups)], dtype=np.int32)
    datafit = module.datafits.LogisticGroup if is_logistic else module.datafits.QuadraticGroup
    solver = module.solvers.GroupProxNewton if is_logistic else module.solvers.GroupBCD
    fit_intercept = not isinstance(X, np.ndarray)
    coef, eta, coefs = np.zeros(X.shape[1] + fit_intercept), np.zeros(len(y)), []
    for alpha in alphas:
        penalty = module.penalties.WeightedGroupL2(alpha, weights, bounds, indices)
        solve = solver(tol=alpha * 1e-4, max_iter=1000, fit_intercept=fit_intercept).solve
        coef = solve(X, y, datafit(bounds, indices), penalty, coef, eta)[0]  # which updates eta
        coefs.append(coef[: X.shape[1]].copy())
    return np.array(coefs)


def compute_feols_stderr(formula: str, frame: Any, module: ModuleType, **parameters: Any) -> Any:
    return module.feols(formula, frame, **parameters).se().to_numpy()[1:]


def fit_feols(formula: str, frame: Any, clusters: str, module: ModuleType) -> Any:
    fit = module.feols(formula, frame, vcov={"CRV1": clusters}, copy_data=False, lean=True)
    return [*fit.coef(), *fit.se()]


def compute_feols_coef(formula: str, frame: Any, name: str, module: ModuleType) -> Any:
    return module.feols(formula, frame, vcov="iid").coef()[[name]].to_numpy()


def fit_glum_formula(formula: str, frame: Any, name: str, module: ModuleType) -> Any:
    model = module.GeneralizedLinearRegressor(formula=formula, drop_first=True).fit(frame)
    return model.coef_[[list(model.feature_names_).index(name)]]


def fit_within(codes: Any, columns: Any, module: ModuleType) -> Any:
    """The coefficients of the last column on the others, after demeaning."""
    residuals = module.solve_batch(codes, columns).demeaned
    gram = residuals.T @ residuals
    return np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])


def fit_pygam(X: Any, y: Any, module: ModuleType) -> Any:
    return module.LinearGAM().fit(X, y).predict(X)


def compute_pygam_bands(X: Any, y: Any, models: dict[str, Any], module: ModuleType) -> Any:
    """Only the first call fits, to the first len(y) rows. Chunks of X bound the memory."""
    if not models:
        models["fitted"] = module.LinearGAM().fit(X[: len(y)], y)
    chunks = np.array_split(X, len(X) // 20_000 + 1)
    return np.vstack([models["fitted"].confidence_intervals(chunk) for chunk in chunks])


@cache
def get_external_versions() -> dict[str, str]:
    """The version of each installed external distribution. Empty if PEER_PYTHON does not exist."""
    if not PEER_PYTHON.exists():
        return {}
    listing = subprocess.check_output([PEER_PYTHON, "-m", "pip", "list", "--format=json"])
    versions = {entry["name"].replace("_", "-"): entry["version"] for entry in json.loads(listing)}
    return {name: versions[name] for name in EXTERNAL_PACKAGES.values() if name in versions}


@cache
def _start_server(module_name: str) -> subprocess.Popen[bytes]:
    """One process per module, so that a JIT runs once and no peer can patch another."""
    command = [PEER_PYTHON, "-E", "-m", __name__, module_name]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT)


def create_external_sampler(module_name: str, run: Callable[[ModuleType], Any]) -> Sampler:
    """Send ``run`` and its data to the server of ``module_name``, replacing its last function."""
    server = _start_server(module_name)

    def send_request(request: Any) -> None:
        pickle.dump(request, server.stdin)
        server.stdin.flush()

    def request_sample(duration: float) -> Sample:
        send_request(duration)
        response = pickle.load(server.stdout)
        if isinstance(response, str):
            raise RuntimeError(f"{module_name} failed in {PEER_PYTHON}: {response}")
        return response

    send_request(run)
    return request_sample


def _serve_requests(module_name: str) -> None:
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a peer's printed output must not corrupt the responses
    module = import_module(module_name)
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        if callable(request):
            function = partial(request, module)
            continue
        try:
            response = sample_and_wait(function, request)
        except Exception as error:
            response = repr(error)
        pickle.dump(response, responses)
        responses.flush()


if __name__ == "__main__":
    _serve_requests(sys.argv[1])
