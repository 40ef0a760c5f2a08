"""Draw docs/images/loess.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from fastreg import Loess, lowess

rng = np.random.default_rng(0)
x = np.sort(rng.gamma(3, 1.2, 400))
y = np.sin(x) + 0.3 * rng.normal(size=len(x))
grid = np.linspace(x[0], x[-1], 300)[:, None]
figure, (band, robust, surface) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")

model = Loess(0.4).fit(x[:, None], y)
band.plot(x, y, ".", color="0.7", markersize=3)
band.fill_between(grid[:, 0], *model.predict_interval(grid, kind="confidence").T, alpha=0.3)
band.plot(grid, model.predict(grid))
band.set(title="Loess(span=0.4), 95% band", xlabel="x", ylabel="y")

y_with_outliers = y + rng.uniform(2, 5, len(x)) * (rng.uniform(size=len(x)) < 0.12)
robust.plot(x, y_with_outliers, ".", color="0.7", markersize=3)
for iterations in 3, 0:
    robust.plot(x, lowess(x, y_with_outliers, 0.2, iterations), label=f"iterations={iterations}")
robust.legend()
robust.set(title="lowess(frac=0.2) with 12% outliers", xlabel="x", ylabel="y")

X = rng.uniform(size=(100_000, 2))
heights = np.sin(6 * X[:, 0]) * np.cos(4 * X[:, 1]) + rng.normal(size=len(X))
plane = np.mgrid[0.01:0.99:80j, 0.01:0.99:80j]
fitted = Loess(0.1).fit(X, heights).predict(plane.reshape(2, -1).T)
figure.colorbar(surface.contourf(*plane, fitted.reshape(80, 80), 12))
surface.set(title="Two predictors, 100,000 noisy rows", xlabel="x0", ylabel="x1")

figure.savefig(Path(__file__).parents[1] / "docs" / "images" / "loess.png", dpi=90)
