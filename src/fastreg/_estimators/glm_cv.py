"""Generalized linear models, with penalties chosen by cross-validation."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

from fastreg._estimators.glm import GLM
from fastreg._estimators.glm_cv_base import CV_RULES, L1_RATIOS, CrossValidatedGLM
from fastreg._estimators.glm_family import DEFAULT_POWER
from fastreg._estimators.parameters import Rule
from fastreg._model_selection.folds import get_fold_columns


class GLMCV(CrossValidatedGLM, GLM):
    """:class:`GLM`, with the penalty that predicts held-out rows best.

    Parameters
    ----------
    family : str
        The likelihood, as in :class:`GLM`.
    link, power, theta : str, float, float or "auto"
        As in :class:`GLM`. With ``theta="auto"``, every fit estimates its own θ.
    formula : str, optional
        The terms in R's notation, such as "y ~ log(a) + b * g", for an X that is a frame.
    l1_ratio : float or list of float
        0 for a ridge penalty, 1 for the lasso, or the values to try. The one with the least error
        is chosen, and ``rule`` then chooses among its penalties.
    alphas : int or list of float
        The penalties to try, or how many to take from the data. They are put in decreasing order.
    eps : float, optional
        The smallest penalty taken from the data, as a fraction of the largest. By default it is as
        in :meth:`GLM.compute_path`, and the grid is extended while a smaller penalty may lower the
        held-out deviance.
    cv : int, "loo", splitter, (train, test) pairs, or array of fold labels
        The folds. A number of folds is stratified for a binomial y of two classes.
    rule : {"min", "1se"}
        Choose the least error, or the largest penalty within one standard error of it.
    scoring : str or callable, optional
        A scikit-learn scorer, such as "roc_auc", in place of the deviance. A function
        ``scoring(model, X, y)`` may use X only as the argument of the model's predictions.
    fit_intercept : bool
        Whether the model has an intercept.
    standardize : bool
        Whether to penalize the coefficients of standardized columns. Each fold has its own scales.
    penalty_factor : array of shape (n_features,) or dict, optional
        Multiplies each column's penalty. 0 leaves a column unpenalized.
        With a ``formula``, it has an entry for each term, or maps some terms to their factors.
    feature_groups : "terms", int, list or dict, optional
        Groups of columns that the L1 term selects together, as the group lasso: a label for each
        column, lists of names or indices, or a group size. "terms" makes a group of each term or
        categorical column.
    positive : bool
        Whether coefficients must be 0 or more.
    tol : float
        The typical error of the linear predictor in the paths. The chosen model's is at most 1e-8.
    max_iter : int
        The maximum number of steps in each fit.
    shuffle : bool
        Whether an integer ``cv`` assigns rows to folds at random, or in contiguous blocks.
    random_state : int, Generator, RandomState or None
        The seed of that shuffle.
    missing : {"raise", "drop"}
        What to do with rows that have missing values.
    unknown : {"raise", "mean"}
        What to predict for a level of a categorical column that ``fit`` did not see.
    n_jobs : int, optional
        The number of threads. By default, as many as BLAS is allowed.
    verbose : bool
        Whether to show a progress bar over the fits.

    Attributes
    ----------
    alpha_, l1_ratio_ : float
        The chosen penalty and mix.
    alphas_ : ndarray of shape (n_alphas,)
        The penalties that were tried with each ratio.
    coef_, intercept_, deviance_, null_deviance_, theta_ : as in :class:`GLM`
        Of the fit to all the rows with the chosen penalty.
    cv_ : CVResult
        The held-out error of each ratio's penalties in turn.
    """

    _rules: ClassVar[dict[str, Rule]] = GLM._rules | CV_RULES | {"l1_ratio": L1_RATIOS}
    _batch_extras = ("offset",)
    _plain_class = GLM

    def __init__(
        self,
        family: str = "gaussian",
        *,
        link: str = "auto",
        power: float = DEFAULT_POWER,
        theta: float | str = "auto",
        formula: str | None = None,
        l1_ratio: Any = 0.0,
        alphas: Any = 100,
        eps: float | None = None,
        cv: Any = 5,
        rule: str = "min",
        scoring: Any = None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: Any = None,
        feature_groups: Any = None,
        positive: bool = False,
        tol: float = 1e-4,
        max_iter: int = 100,
        shuffle: bool = True,
        random_state: Any = 0,
        missing: str = "raise",
        unknown: str = "raise",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.formula = formula
        self.l1_ratio = l1_ratio
        self.alphas = alphas
        self.eps = eps
        self.cv = cv
        self.rule = rule
        self.scoring = scoring
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.penalty_factor = penalty_factor
        self.feature_groups = feature_groups
        self.positive = positive
        self.tol = tol
        self.max_iter = max_iter
        self.shuffle = shuffle
        self.random_state = random_state
        self.missing = missing
        self.unknown = unknown
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
    ) -> Self:
        """Choose the penalty, and fit the model with it to all the rows.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The predictors.
        y : array of shape (n_samples,), or str
            The target.
            A str names a column of X. Omit y if ``formula`` has a response.
        sample_weight : array of shape (n_samples,) or str, optional
            Weights for both fitting and scoring. A row of zero weight is dropped before folding.
        offset : float, array of shape (n_samples,) or str, optional
            A known term of the linear predictor, such as the logarithm of an exposure.
        groups : array of shape (n_samples,) or str, optional
            Rows with the same label are held out together. A splitter receives them.
        """
        extras = get_fold_columns(self.cv, groups) | {"offset": offset}
        return self._fit_source(self._create_source(X, y, sample_weight, **extras))

    def fit_batches(self, batches: Iterable[Any]) -> Self:
        """As ``fit`` to all the rows of some batches, holding one batch at a time.

        Parameters
        ----------
        batches : iterable of tuples
            (X, y), followed by sample_weight and offset if they are needed. They are read several
            times for each penalty, and must come in the same order each time.
        """
        return super().fit_batches(batches)
