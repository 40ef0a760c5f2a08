"""GLMs with fixed effects: the whole call from a frame, with classical errors."""

import numpy as np
import pytest

from benchmarks import panels
from benchmarks.r_peer import RPeer
from fastreg import GLM

TERMS = ["worker", "firm"]


def make_frame(labels, p, family):
    """y is drawn from the family, at a predictor that depends on every column and factor."""
    frame, rng = panels.make_frame(labels, p), np.random.default_rng(2)
    eta = frame.drop(columns=["y", *labels]).sum(axis=1).to_numpy()
    eta = (eta + sum(rng.standard_normal(x.max() + 1)[x] for x in labels.values())) / (p + 1) ** 0.5
    eta /= 2
    y = rng.poisson(np.exp(eta)) if family == "poisson" else rng.logistic(size=len(eta)) < eta
    return frame.assign(y=y.astype(np.float64))


def compare_fits(compare_timings, title, labels, p, family, target):
    """The output is the coefficients and errors, which in fixest have no small-sample factor."""
    frame = make_frame(labels, p, family)
    formula = f"y ~ {' + '.join(f'x{j}' for j in range(p))} | {' + '.join(labels)}"
    function = "fepois(" if family == "poisson" else "feglm(family = 'logit', "
    code = (
        f"m <- {function}{formula}, d, vcov = 'iid', ssc = ssc(K.adj = FALSE), notes = FALSE, "
        "lean = TRUE); c(coef(m), se(m))"
    )

    def fit():
        model = GLM(family, formula=formula).fit(frame)
        return np.append(model.coef_, model.stderr_)

    compare_timings(
        f"{family}, {title}, {len(frame):,} × {p}",
        fastreg=fit,
        numpy=None,
        peers=[RPeer("fixest", "fixest", code, {"d": frame}, setup="setFixest_nthreads(0)")],
        check=1e-4,
        targets={"peers": target},
        work={"rows": len(frame)},
    )


@pytest.mark.parametrize(
    ("family", "target"), [("poisson", 4), pytest.param("binomial", 2, marks=pytest.mark.full_only)]
)
def test_random_firms(compare_timings, family, target):
    labels = panels.make_random_firms(compare_timings.select_size(1_000_000, quick=100_000))
    labels = {name: labels[name] for name in TERMS}
    compare_fits(compare_timings, "worker + random firm, shuffled", labels, 5, family, target)


@pytest.mark.full_only
def test_nearby_moves(compare_timings):
    """fixest is too slow for more rows."""
    labels = panels.make_nearby_moves(compare_timings.select_size(50_000, quick=20_000))
    labels = {name: labels[name] for name in TERMS}
    compare_fits(compare_timings, "worker + firm, 5% move", labels, 5, "poisson", 2)


def test_small_panel(compare_timings):
    compare_fits(compare_timings, "worker + year", panels.make_panel(1_000), 2, "poisson", 1)
