"""Draw docs/images/convergence.png: the iterative solvers on one problem in raw units."""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from fastreg import LinearRegression, SGDRegressor

STEP_COUNT = 40
MIN_EXCESS_LOSS = 1e-14  # below this is rounding

rng = np.random.default_rng(0)
standard = rng.standard_normal((20_000, 10)) + 0.7 * rng.standard_normal((20_000, 1))
X = (standard + 1) * np.geomspace(0.3, 3, 10)
y = 5 + standard @ rng.standard_normal(10) + rng.standard_normal(len(X))

min_loss = np.mean((y - LinearRegression().fit(X, y).predict(X)) ** 2) / 2
iteration_options = {"max_iter": STEP_COUNT, "tol": None}
models = {
    "gradient descent, learning_rate=0.03": LinearRegression(
        solver="gd", learning_rate=0.03, **iteration_options
    ),
    "SGD, constant eta0=0.003": SGDRegressor(
        learning_rate="constant", eta0=0.003, **iteration_options
    ),
    "SGD, defaults": SGDRegressor(**iteration_options),
    "gradient descent, defaults": LinearRegression(solver="gd", **iteration_options),
    "Newton's method": LinearRegression(solver="newton"),
}

figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
for label, model in models.items():
    with warnings.catch_warnings(action="error"):
        excess = np.maximum(model.fit(X, y).loss_history_ / min_loss - 1, MIN_EXCESS_LOSS)
    steps = np.arange(1, len(excess) + 1)
    (line,) = axes.semilogy(steps, excess, marker="o", markersize=3 if len(steps) > 1 else 7)
    axes.annotate(
        label,
        (steps[-1], excess[-1]),
        (8, 0),
        textcoords="offset points",
        va="center",
        color=line.get_color(),
    )
axes.set(
    xlim=(0, STEP_COUNT + 0.5),
    xlabel="Steps, or epochs of SGD",
    ylabel="Loss / least-squares loss − 1",
)
axes.set_title("20,000 rows of 10 correlated columns, neither centered nor scaled", pad=14)
axes.spines[["top", "right"]].set_visible(False)
axes.grid(axis="y", alpha=0.3)
figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "convergence.png", dpi=110)
