"""Selectors choose whole terms of a formula, and keep the margins of each interaction."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from formula_data import CONTAINERS, create_frame
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.pipeline import make_pipeline

import fastreg as fr

FORMULA = "y ~ a * b * g + poly(c, 2)"
TERMS = ["a", "b", "g", "poly(c, 2)", "a:b", "a:g", "b:g", "a:b:g"]


def create_interaction_frame(seed):
    """Only interactions matter, so an unconstrained search would skip their margins."""
    frame = create_frame(80, seed)
    frame["a"] -= 3
    noise = np.random.default_rng(seed).normal(size=80)
    frame["y"] = 2 * frame.a * frame.b + frame.b * np.sign((frame.g == "q") - 0.5) + noise
    return frame


def build_term(frame, term):
    columns = np.ones((len(frame), 1))
    for factor in term.split(":"):
        if factor == "g":
            values = np.column_stack([frame.g == "q", frame.g == "r"])
        else:
            values = frame[[factor]] if factor in frame else np.column_stack([frame.c, frame.c**2])
        columns = np.einsum("ij,ik->ijk", columns, np.asarray(values, float)).reshape(
            len(frame), -1
        )
    return columns


def compute_residuals(frame, terms, y):
    X = np.hstack([np.ones((len(frame), 1)), *(build_term(frame, term) for term in terms)])
    return y - X @ np.linalg.lstsq(X, y)[0], X.shape[1]


def compute_bic(frame, terms):
    residuals, df = compute_residuals(frame, terms, frame.y.to_numpy())
    return len(frame) * np.log(residuals @ residuals) + df * np.log(len(frame))


def get_margins(term):
    return {x for x in TERMS if set(x.split(":")) < set(term.split(":"))}


def is_hierarchical(terms):
    return all(get_margins(term) <= set(terms) for term in terms)


def get_path(selector):
    return [set(selector.term_names_[support]) for support in selector.path_.supports]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["forward", "backward", "stepwise", "exhaustive"])
def test_subset_path_equals_a_naive_search(method, seed):
    frame = create_interaction_frame(seed)
    path = get_path(fr.SubsetSelector(method, formula=FORMULA).fit(frame))
    assert list(map(len, path)) == list(range(9))
    for size in range(1, 8):
        subsets = [set(x) for x in combinations(TERMS, size) if is_hierarchical(x)]
        if method != "exhaustive":
            is_larger = [method != "backward" and x > path[size - 1] for x in subsets]
            is_smaller = [method != "forward" and x < path[size + 1] for x in subsets]
            subsets = np.array(subsets)[np.logical_or(is_larger, is_smaller)]
        assert is_hierarchical(path[size])
        best = min(compute_bic(frame, subset) for subset in subsets)
        assert compute_bic(frame, path[size]) <= best + 1e-8


@pytest.mark.parametrize("method", ["forward", "stepwise"])
def test_wide_search_on_rows_respects_marginality(method):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 10)), columns=list("abcdefghij"))
    frame["y"] = 5 * frame.a + 5 * frame.b + 3 * frame.a * frame.b + frame.c * frame.d
    selector = fr.SubsetSelector(method, formula="y ~ .^2", max_features=6).fit(frame)
    assert get_path(selector)[3] == {"a", "b", "a:b"}
    for terms in get_path(selector):
        assert {factor for term in terms for factor in term.split(":")} <= terms


def test_parallel_exhaustive_search_finds_the_best_hierarchical_subsets():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 7)), columns=list("abcdefy"))
    frame["y"] += frame.a * frame.b + frame.b * frame.d + frame.e * frame.f
    selector = fr.SubsetSelector("exhaustive", formula="y ~ .^2", max_features=4, n_jobs=2)
    for size, terms in enumerate(get_path(selector.fit(frame))):
        subsets = map(set, combinations(selector.term_names_, size))
        subsets = [x for x in subsets if set("".join(x)) - {":"} <= x]
        assert terms == min(subsets, key=lambda subset: compute_bic(frame, subset))


@pytest.mark.parametrize("method", ["backward", "exhaustive"])
def test_search_with_dependent_terms_respects_marginality(method):
    frame = create_interaction_frame(0)
    frame["h"] = frame.g.where(frame.c > 0, frame.g + "x")  # nested in g
    selector = fr.SubsetSelector(method, formula="y ~ h + a * b + b * g").fit(frame)
    assert all(map(is_hierarchical, get_path(selector)))
    assert {"a", "b", "a:b"} <= set(selector.term_names_[selector.support_])


@pytest.mark.parametrize("method", ["forward", "backward", "exhaustive"])
def test_keep_adds_the_margins_of_a_term(method):
    selector = fr.SubsetSelector(method, formula=FORMULA, keep=["a:g"])
    path = get_path(selector.fit(create_interaction_frame(0)))
    assert path[0] == {"a", "g", "a:g"}
    assert list(map(len, path)) == list(range(3, 9))


def test_filter_tests_each_term_given_its_margins():
    frame = create_interaction_frame(0)
    selector = fr.FilterSelector(3, formula=FORMULA).fit(frame)
    assert list(selector.term_names_) == TERMS
    for term, score, p_value in zip(TERMS, selector.scores_, selector.pvalues_, strict=True):
        small, small_df = compute_residuals(frame, get_margins(term), frame.y.to_numpy())
        large, df = compute_residuals(frame, {term, *get_margins(term)}, frame.y.to_numpy())
        expected = (small @ small / (large @ large) - 1) * (80 - df) / (df - small_df)
        assert score == pytest.approx(expected)
        assert p_value == pytest.approx(stats.f.sf(expected, df - small_df, 80 - df))
    assert selector.formula_ == "y ~ a + b + a:b"
    for k in range(9):
        terms = selector.term_names_[selector.set_params(k=k).fit(frame).support_]
        assert len(terms) == k
        assert is_hierarchical(terms)


def test_filter_keeps_the_sign_of_a_partial_correlation():
    frame = create_interaction_frame(0)
    selector = fr.FilterSelector(formula="I(-y) ~ a * b", method="correlation").fit(frame)
    residuals = [compute_residuals(frame, "ab", x)[0] for x in (-frame.y, frame.a * frame.b)]
    assert selector.scores_[2] == pytest.approx(np.corrcoef(*residuals)[0, 1])


def test_filter_with_two_classes_equals_the_test_of_their_indicator():
    frame = create_frame()
    expected = fr.FilterSelector(formula=FORMULA).fit(frame.assign(y=frame.label == "yes"))
    selector = fr.FilterSelector(formula=FORMULA).fit(frame.assign(y=frame.label))
    assert_allclose(selector.pvalues_, expected.pvalues_)


def test_mutual_information_of_a_joint_term_raises():
    with pytest.raises(ValueError, match=r"'poly\(c, 2\)' has several columns"):
        fr.FilterSelector(formula=FORMULA, method="mutual_info").fit(create_frame())


def test_lasso_selector_adds_margins():
    selector = fr.LassoSelector(formula="y ~ a * b + c").fit(create_interaction_frame(0))
    assert selector.coef_[0] == 0
    assert selector.formula_ == "y ~ a + b + a:b"


@pytest.mark.parametrize("container", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize(
    "selector", [fr.SubsetSelector(), fr.LassoSelector(), fr.FilterSelector(5)], ids=repr
)
def test_transform_gives_the_design_of_the_chosen_formula(selector, container):
    frame = create_interaction_frame(1)
    X = CONTAINERS[container](frame)
    selector.set_params(formula="y ~ (a + g) * b + poly(c, 2)").set_output(transform="pandas")
    transformed = selector.fit_transform(X)
    expected = fr.LinearRegression(formula=selector.formula_).fit(frame)
    assert "g[q]" in transformed
    assert list(transformed) == list(expected.coef_names_)
    assert_allclose(fr.LinearRegression().fit(transformed, frame.y).coef_, expected.coef_)
    with pytest.raises(ValueError, match="cannot recover X"):
        selector.inverse_transform(transformed)


def test_chosen_formula_keeps_quotes_offsets_and_intercept():
    frame = create_frame().rename(columns={"a": "unit price"})
    selector = fr.SubsetSelector(formula="y ~ `unit price` + c + offset(b) - 1", n_features=1)
    assert selector.fit(frame).formula_ == "y ~ 0 + `unit price` + offset(b)"
    refitted = fr.LinearRegression(formula=selector.formula_).fit(frame)
    assert_allclose(refitted.predict(frame), selector.predict(frame))


def test_empty_selection_gives_the_intercept_formula():
    selector = fr.SubsetSelector(formula="y ~ a * b", n_features=0).fit(create_frame())
    assert selector.formula_ == "y ~ 1"
    with pytest.warns(UserWarning, match="chose no column"):
        assert selector.transform(create_frame()).shape == (120, 0)


def test_pipeline_with_a_selector_is_cross_validated():
    frame = create_interaction_frame(0)
    selector = fr.SubsetSelector(formula=FORMULA)
    pipeline = make_pipeline(selector, fr.LinearRegression())
    expected = fr.cross_val_error(selector, frame, cv=3).fold_errors
    assert_allclose(fr.cross_val_error(pipeline, frame, cv=3).fold_errors, expected)
