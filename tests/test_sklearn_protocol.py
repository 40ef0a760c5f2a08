import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastreg import LinearRegression, Ridge


@pytest.mark.filterwarnings("ignore:These columns are constant or linearly dependent")
@parametrize_with_checks(
    [
        LinearRegression(),
        LinearRegression(solver="qr", fit_intercept=False),
        Ridge(),
        Ridge(standardize=True, positive=True),
        Ridge(missing="drop"),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)
