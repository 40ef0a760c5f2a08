"""Two-stage least squares: the whole call from a frame, with its diagnostics."""

from functools import partial

import numpy as np
import pytest

from benchmarks import panels
from benchmarks.comparison import Peer
from benchmarks.external import fit_feols
from benchmarks.r_peer import RPeer
from fastreg import LinearRegression


def make_instrumented_frame(labels, p):
    """p predictors, of which d is endogenous, and two instruments."""
    frame, rng = panels.make_frame(labels, p - 1), np.random.default_rng(2)
    z1, z2, confounder = rng.standard_normal((3, len(frame)))
    d = z1 + z2 / 2 + confounder + frame["x0"]
    return frame.assign(d=d, z1=z1, z2=z2, y=frame["y"] + 2 * d + confounder)


def compare_fits(compare_timings, title, frame, absorbed, target):
    """Errors are clustered by worker. The output is the sorted coefficients and errors."""
    predictors = [name for name in frame if name.startswith("x")]
    exogenous = "y ~ " + " + ".join(predictors)
    formula = f"{exogenous} + [d ~ z1 + z2]{absorbed}"
    r_formula = f"{exogenous}{absorbed} | d ~ z1 + z2"
    code = f"m <- feols({r_formula}, frame, ~worker, notes = FALSE, lean = TRUE)"

    def fit():
        model = LinearRegression(formula=formula, cov_type="cluster").fit(frame, clusters="worker")
        return np.append(model.coef_, model.stderr_)

    def is_close(ours, theirs):
        """The peers order the coefficients differently."""
        return np.allclose(np.sort(ours), np.sort(theirs), 1e-6, 0)

    setup, output = "setFixest_nthreads(0)", "; c(coef(m), se(m))"
    compare_timings(
        f"{title}, {len(frame):,} × {len(predictors) + 1}",
        fastreg=fit,
        numpy=None,
        peers=[
            RPeer("fixest", "fixest", code + output, {"frame": frame}, setup=setup),
            Peer("pyfixest", "pyfixest", partial(fit_feols, formula, frame, "worker")),
        ],
        check=is_close,
        targets={"peers": target},
        work={"rows": len(frame)},
    )


def test_one_factor(compare_timings):
    n = compare_timings.select_size(5_000_000, quick=500_000)
    frame = make_instrumented_frame({"worker": panels.make_panel(n)["worker"]}, 10)
    compare_fits(compare_timings, "2SLS, worker, sorted", frame, " | worker", 10)


@pytest.mark.full_only
def test_shuffled_rows(compare_timings):
    n = compare_timings.select_size(1_000_000, quick=100_000)
    frame = make_instrumented_frame(panels.make_random_firms(n), 5)
    compare_fits(compare_timings, "2SLS, worker + firm, shuffled", frame, " | worker + firm", 2)


def test_small_panel(compare_timings):
    frame = make_instrumented_frame({"worker": panels.make_panel(1_000)["worker"]}, 3)
    compare_fits(compare_timings, "2SLS, worker", frame, " | worker", 2)
