"""A categorical column with many levels in a plain frame: the whole call, without a formula."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from benchmarks.comparison import Peer
from benchmarks.external import fit_feols
from benchmarks.r_peer import RPeer
from fastreg import LassoCV, LinearRegression, RidgeCV

NUMERIC = list("abcde")


def make_frame(row_count, level_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, len(NUMERIC))), columns=NUMERIC)
    levels = rng.permutation(row_count) % level_count  # without singletons, which peers drop
    frame["g"] = pd.Categorical(levels)
    frame["y"] = frame.a + rng.normal(size=level_count)[levels] + rng.normal(size=row_count)
    return frame


def compare_clustered_fits(compare_timings, row_count, level_count):
    """The peers absorb the factor, which changes only the small-sample factor of the errors."""
    frame, formula = make_frame(row_count, level_count), f"y ~ {' + '.join(NUMERIC)} | g"
    k = len(NUMERIC)
    ratio = ((row_count - k - level_count) / (row_count - k - 1)) ** 0.5

    def fit():
        model = LinearRegression(cov_type="cluster").fit(frame, "y", clusters=frame.g)
        return np.append(model.coef_[:k], ratio * model.stderr_[:k])

    code = f"m <- feols({formula}, d, ~g, notes = FALSE, lean = TRUE); c(coef(m), se(m))"
    numbered = frame.astype({"g": int})
    compare_timings(
        f"clustered errors beside {level_count:,} levels, {row_count:,} × {k}",
        fastreg=fit,
        numpy=None,
        peers=[
            RPeer("fixest", "fixest", code, {"d": numbered}, setup="setFixest_nthreads(0)"),
            Peer("pyfixest", "pyfixest", partial(fit_feols, formula, numbered, "g")),
        ],
        check=1e-6,
        work={"rows": row_count},
    )


@pytest.mark.parametrize("level_count", [300, 4_200])
def test_clustered_errors(compare_timings, level_count):
    row_count = compare_timings.select_size(1_000_000, quick=100_000)
    compare_clustered_fits(compare_timings, row_count, level_count)


@pytest.mark.full_only
def test_clustered_errors_of_very_many_levels(compare_timings):
    compare_clustered_fits(compare_timings, 1_000_000, 50_000)


@pytest.mark.parametrize(
    ("create", "row_count", "level_count"), [(RidgeCV, 100_000, 4_000), (LassoCV, 500_000, 8_000)]
)
@pytest.mark.full_only
def test_cross_validation(compare_timings, create, row_count, level_count):
    """Timed against a tenth of the levels, to show that their number matters little."""
    frame, smaller = (make_frame(row_count, count) for count in (level_count, level_count // 10))
    compare_timings(
        f"{create.__name__}, {row_count:,} rows with {level_count:,} levels",
        fastreg=lambda: create().fit(frame, "y").coef_,
        numpy=None,
        peers=[],
        references={"a tenth of the levels": lambda: create().fit(smaller, "y").coef_},
        work={"rows": row_count},
    )
