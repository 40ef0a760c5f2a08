"""mgcv's fits, from tests/r/gam.R, with the same models in fastreg's notation."""

import json
from functools import cache
from pathlib import Path

import pandas as pd

from fastreg import GAM

REFERENCE = json.loads((Path(__file__).parent / "r" / "gam.json").read_text())
TABLES = {name: pd.DataFrame(columns) for name, columns in REFERENCE["tables"].items()}
FRAME = TABLES["simulated"]

GAUSSIAN_FORMULAS = {
    "plain": "y ~ s(x) + s(z) + u",
    "weighted": "y ~ s(x, k=20) + s(z) + g * u",
    "line_and_null": "y ~ s(x) + s(u) + s(hour)",
    "by": "y_by ~ g + s(x, by=g) + s(z, by=u)",
    "tensor": "y_te ~ te(x, z) + s(hour, bs='cp') + s(shop, bs='re')",
    "cyclic_tensor": "y_te ~ te(x, hour, bs=c('ps', 'cp'), k=[5, 6])",
    "three_margins": "y ~ te(x, z, u, k=4)",
    "random_slope": "y_te ~ s(x) + s(shop, bs='re', by=z)",
    "skewed": "y_skewed ~ s(skewed, k=20) + s(few)",
    "mcycle": "accel ~ s(times, k=25)",
    "airquality": "log(Ozone) ~ s(Solar.R) + te(Wind, Temp)",
}
FAMILY_RESPONSES = {
    "binomial": "binary",
    "probit": "binary",
    "poisson": "count",
    "quasipoisson": "dispersed",
    "negative_binomial": "dispersed",
    "gamma": "positive",
    "inverse_gaussian": "positive",
    "tweedie": "claims",
}


@cache
def fit_reference_model(name):
    """The fitted model, the rows at which mgcv predicted, and mgcv's results."""
    frame, expected = TABLES.get(name, FRAME), REFERENCE["fits"][name]
    if name in GAUSSIAN_FORMULAS:
        model = GAM(formula=GAUSSIAN_FORMULAS[name])
    else:
        offset = " + offset(log(exposure))" * (name == "poisson")
        family, link = ("binomial", name) if name == "probit" else (name, "auto")
        model = GAM(
            family, link=link, formula=f"{FAMILY_RESPONSES[name]} ~ s(x) + s(z) + u{offset}"
        )
    model.fit(frame, sample_weight="w" if name == "weighted" else None)
    return model, frame.iloc[expected["rows"]], expected
