"""The ``marginal_effects`` member of least-squares and generalized linear models."""

from collections.abc import Collection
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from fastreg._estimators.concurrency import use_snapshot
from fastreg._estimators.inference import CoefficientInference
from fastreg._estimators.parameters import OPEN_FRACTION
from fastreg._inference.marginal_effects import MarginalEffects, Variable, find_variables
from fastreg._io.batches import Batch, add_elementwise
from fastreg._io.dask import Partitions
from fastreg._io.dask_guard import is_dask
from fastreg._io.frames import order_column_labels, wrap_feature_frame
from fastreg._io.offsets import require_offset
from fastreg._objective.links import IdentityLink, Link
from fastreg._reporting.effect_table import create_effect_table
from fastreg._reporting.table import Table
from fastreg._runtime.threads import use_threads
from fastreg._runtime.types import Array


class MarginalEffectsMixin(CoefficientInference):
    @use_snapshot
    def marginal_effects(
        self,
        X: Any,
        *,
        variables: Collection[str] | None = None,
        level: float = 0.95,
        sample_weight: Any = None,
        offset: Any = None,
    ) -> Table:
        """The average change in the predicted mean for each variable, with delta-method errors.

        A numeric variable's effect is the derivative through every term that reads it. That of a
        categorical or boolean one is the difference between each level and the reference.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (n_samples, n_features)
            The rows to average over, usually those that the model was fitted on.
        variables : list of str, optional
            The names of the columns to report. By default, all that the model's terms read.
        level : float
            The intervals' coverage.
        sample_weight : array of shape (n_samples,) or str, optional
            The rows' weights in the average.
        offset : float, array of shape (n_samples,) or str, optional
            Required if the model was fitted with one.

        Returns
        -------
        Table
            With the columns effect, stderr, t or z, pvalue, lower and upper.
        """
        OPEN_FRACTION.check("level", level)
        link, inference = self._get_mean_link(), self._get_inference()
        schema, reader = self._schema, self._get_prediction_reader()
        require_offset(offset, getattr(self, "_has_offset", False))
        X, arguments = self._resolve_columns(X, schema, sample_weight=sample_weight, offset=offset)
        partitions = Partitions(X, arguments, self.n_jobs) if is_dask(X) else None
        selected = self._select_variables(
            X if partitions is None else partitions.empty[0], variables
        )
        effects = MarginalEffects(inference, link, schema, reader.encoding, selected)

        def compute_sums(_: int, batch: Batch) -> tuple[Any, ...]:
            X, weights, offset = batch
            no_target = np.broadcast_to(0.0, X.shape[0] if hasattr(X, "shape") else len(X))
            data = reader.read_dataset(X, no_target, weights, schema, offset=offset)
            data.check_finite()
            return effects.compute_sums(data, X)

        with use_threads(self.n_jobs):
            if partitions is None:
                sums = compute_sums(0, (X, arguments["sample_weight"], arguments["offset"]))
            else:
                sums = partitions.reduce(compute_sums, add_elementwise)
            if not sums[0]:
                raise ValueError("X has no complete row of positive weight to average over.")
            values, stderr = effects.compute_estimates(inference, sums)
        self._mask_separated_errors(selected, stderr)
        rows = f"{sums[0]:,} rows" + ", with their weights" * (sample_weight is not None)
        if sample_weight is None and inference.is_weighted:
            rows += ", without the weights of the fit"
        names = self._get_target_names()
        return create_effect_table(inference, schema, names, selected, values, stderr, level, rows)

    def _select_variables(self, X: Any, names: Collection[str] | None) -> list[Variable]:
        schema, booleans = self._schema, []
        if (frame := wrap_feature_frame(X, schema)) is not None:
            dtypes, labels = frame.schema, order_column_labels(frame.columns, schema)
            pairs = zip(schema.variables, labels, strict=False)  # the reader checks the width
            booleans = [name for name, label in pairs if dtypes[label] == nw.Boolean]
        elif getattr(X, "dtype", None) == np.dtype(bool):
            booleans = list(schema.variables)
        available = find_variables(schema, booleans)
        names = list(available if names is None else [names] if isinstance(names, str) else names)
        if not (names and available.keys() >= set(names)):
            raise ValueError(
                "variables must name one or more columns that the model's terms read, such as "
                f"{list(available)[:10]}, not {[name for name in names if name not in available]}."
            )
        return [available[name] for name in dict.fromkeys(names)]

    def _get_mean_link(self) -> Link:
        """Raises for a model whose marginal effects are not supported."""
        self._check_is_fitted()
        if (class_count := len(getattr(self, "classes_", ()))) > 2:
            raise ValueError(f"marginal_effects supports two classes, but y has {class_count:,}.")
        get_family = getattr(self, "_get_fitted_family", None)
        link = IdentityLink() if get_family is None else get_family().link
        formula = self._schema.formula
        if formula is not None and formula.absorbed and not isinstance(link, IdentityLink):
            raise ValueError(
                f"With the {link.name} link, marginal effects depend on the absorbed effects, "
                "which have no covariance. Write them as ordinary terms, such as "
                f"+ C({formula.absorbed[0][0]}), or report summary(exponentiate=True)."
            )
        return link

    def _mask_separated_errors(self, variables: list[Variable], stderr: Array) -> None:
        """The delta method does not hold for a coefficient that has no finite estimate."""
        if (separated := getattr(self, "separated_", None)) is not None and separated.any():
            is_separated = [any(separated[x.columns].any() for x in v.terms) for v in variables]
            stderr[np.repeat(is_separated, [len(v.effect_names) for v in variables])] = np.nan
