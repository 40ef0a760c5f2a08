import re

import numpy as np
import pytest

from fastreg import Lasso, LassoCV, Ridge, RidgeCV, SearchCV, SGDRegressor


def read_final_bars(capsys):
    """The title, count and total at which each bar ended."""
    states = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")]
    matches = [re.match(r"([A-Za-z -]+): .*\| (\d+)/(\d+) ", state) for state in states]
    return [(match[1], int(match[2]), int(match[3])) for match in matches if match]


@pytest.mark.parametrize("shape", [(200, 3), (30, 400)], ids=["moments", "rows"])
def test_lasso_cv_counts_each_fit_of_each_fold(rng, capsys, shape):
    X = rng.normal(size=shape)
    y = X[:, 0] + rng.normal(size=len(X))
    LassoCV(alphas=20, eps=0.01, cv=3, verbose=True).fit(X, y)
    assert read_final_bars(capsys) == [("Cross-validation", 60, 60), ("Path on all rows", 20, 20)]


def test_search_along_one_path_counts_each_fit(rng, capsys):
    X = rng.normal(size=(200, 30))
    y = X[:, 0] + rng.normal(size=len(X))
    SearchCV(Lasso(), {"alpha": [1e-3, 0.1, 0.3, 3]}, cv=3, verbose=True).fit(X, y)
    assert ("Cross-validation", 12, 12) in read_final_bars(capsys)


def test_total_grows_when_a_path_is_extended(rng, capsys):
    X = np.c_[rng.normal(5e4, 2e4, 2000), rng.normal(size=(2000, 3))]
    Lasso(verbose=True).compute_path(X, X @ [1e-4, 1, 2, 3] + rng.normal(size=2000), 10)
    ((title, count, total),) = read_final_bars(capsys)
    assert (title, count) == ("Lasso", total)
    assert total > 10


@pytest.mark.parametrize(
    ("fit", "title"),
    [
        (lambda X, y: RidgeCV(cv=5, verbose=True).fit(X, y), "Cross-validation"),
        (lambda X, y: Ridge(verbose=True).fit_batches([(X, y)]), "Reading batches"),
        (lambda X, y: SGDRegressor(verbose=True, random_state=0).fit(X, y), "SGD"),
    ],
)
def test_bar_has_title(rng, capsys, fit, title):
    X = rng.normal(size=(200, 3))
    fit(X, X[:, 0] + rng.normal(size=len(X)))
    assert read_final_bars(capsys)[0][0] == title


def test_ridge_leave_one_out_counts_each_row_and_alpha(rng, capsys):
    X = rng.normal(size=(200, 3))
    RidgeCV([0.0, 0.1, 10.0], verbose=True).fit(X, X[:, 0] + rng.normal(size=len(X)))
    assert read_final_bars(capsys) == [("Leave-one-out", 600, 600)]
