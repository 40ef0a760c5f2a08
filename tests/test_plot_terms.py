"""What plot_terms draws."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates, pyplot
from matplotlib.collections import LineCollection, PathCollection, PolyCollection
from matplotlib.contour import ContourSet
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fastreg import GAM, Ridge, plot_terms
from tests.gam_reference import FRAME, fit_reference_model


@pytest.fixture(autouse=True)
def close_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def find_collections(ax, kind):
    return [collection for collection in ax.collections if isinstance(collection, kind)]


def test_curve_band_rug_and_partial_residuals():
    model, _, _ = fit_reference_model("poisson")
    ax, _ = plot_terms(model, FRAME)
    x, curve = ax.lines[-1].get_data()
    grid = FRAME.iloc[[0] * len(x)].assign(x=x)
    assert_allclose(curve, model.predict_terms(grid)[:, 1], atol=1e-12)
    upper = curve + 1.959964 * model.predict_terms(grid, stderr=True)[:, 1]
    (band,) = find_collections(ax, PolyCollection)
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(upper.max())
    (rug,) = find_collections(ax, LineCollection)
    assert {segment[0, 0] for segment in rug.get_segments()} <= set(FRAME.x)
    partial = model.predict_terms(FRAME)[:, 1] + FRAME["count"] / model.predict(FRAME) - 1
    assert_allclose(find_collections(ax, PathCollection)[0].get_offsets(), np.c_[FRAME.x, partial])


def test_each_level_has_its_own_rows_and_residuals_are_optional():
    model, _, _ = fit_reference_model("by")
    (ax,) = plot_terms(model, FRAME, terms="s(x):g[b]")
    assert_allclose(
        find_collections(ax, PathCollection)[0].get_offsets()[:, 0], FRAME.x[FRAME.g == "b"]
    )
    for axes in (
        plot_terms(model, FRAME, residuals=False),
        plot_terms(model, FRAME[["x", "z", "u", "g"]]),
    ):
        assert find_collections(axes[0], LineCollection)
        assert not find_collections(axes[0], PathCollection)


def test_surface_and_random_effects():
    model, _, _ = fit_reference_model("tensor")
    surface, _, levels = plot_terms(model)
    x, z = np.meshgrid(*(np.linspace(FRAME[name].min(), FRAME[name].max(), 50) for name in "xz"))
    values = model.predict_terms(FRAME.iloc[[0] * x.size].assign(x=x.ravel(), z=z.ravel()))[:, 0]
    (contours,) = find_collections(surface, ContourSet)
    assert (contours.zmin, contours.zmax) == pytest.approx((values.min(), values.max()))
    effects = pd.Series(model.predict_terms(FRAME)[:, 2]).groupby(FRAME.shop).first().sort_values()
    assert_allclose(levels.lines[-1].get_ydata(), effects)
    assert [label.get_text() for label in levels.get_xticklabels()] == list(effects.index)


def test_dates_missing_values_and_literal_names():
    days = pd.date_range("2021-01-01", periods=len(FRAME))
    frame = pd.DataFrame({"day": days, "$a_$": FRAME.x.mask(FRAME.x < 0.1), "y": FRAME.y})
    model = GAM(missing="drop").fit(frame, "y")
    first, second = plot_terms(model, frame, "y")
    assert first.lines[-1].get_xdata()[-1] == dates.date2num(frame.dropna().day.max())
    assert len(find_collections(second, PathCollection)[0].get_offsets()) == len(frame.dropna())
    second.figure.canvas.draw()  # which fails if the name is parsed as mathematics
    assert second.get_xlabel() == "$a_$"


def test_pipeline_and_given_axes():
    X, (_, axes) = FRAME[["x", "z"]].to_numpy(), pyplot.subplots(1, 2)
    pipeline = make_pipeline(StandardScaler(), GAM()).fit(X, FRAME.y)
    assert list(plot_terms(pipeline, X, FRAME.y, axes=axes)) == list(axes)
    assert axes[0].lines[-1].get_xdata()[0] == pytest.approx(pipeline[0].transform(X)[:, 0].min())


def test_invalid_arguments():
    model, _, _ = fit_reference_model("plain")
    with pytest.raises(ValueError, match=r"terms has 'x'.*'s\(x\)'"):
        plot_terms(model, terms=["x"])
    with pytest.raises(ValueError, match="axes has 1 entries"):
        plot_terms(model, axes=pyplot.subplots()[1])
    with pytest.raises(TypeError, match="needs a GAM"):
        plot_terms(Ridge())
