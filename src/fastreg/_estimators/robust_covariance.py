"""The parameters ``cov_type``, ``max_lag`` and ``weight_type``, and the arguments that they use."""

from typing import Any, ClassVar

from fastreg._estimators.parameters import NONE, Rule, create_choice_rule, create_integer_rule
from fastreg._estimators.streaming import BatchEstimator
from fastreg._inference.frequency_weights import apply_frequency_weights
from fastreg._inference.inference import Inference
from fastreg._inference.level_inference import LevelInference
from fastreg._inference.level_scores import add_level_covariance
from fastreg._inference.sandwich import COV_TYPES, TIME_COV_TYPES, add_robust_covariance
from fastreg._inference.whitened_products import Scorer
from fastreg._io.cluster_columns import get_cluster_names, is_column_list
from fastreg._io.dask_guard import is_dask
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema
from fastreg._io.source import DataSource

COVARIANCE_RULES: dict[str, Rule] = {
    "cov_type": create_choice_rule(*COV_TYPES),
    "max_lag": NONE | create_integer_rule(0),
    "weight_type": create_choice_rule("precision", "frequency"),
}


class RobustEstimator(BatchEstimator):
    """Checks ``clusters``, ``time`` and ``groups`` against ``cov_type``, in ``fit`` and batches."""

    _batch_extras: ClassVar[tuple[str, ...]] = ("clusters", "time", "groups")
    _has_panel_groups: ClassVar[bool] = True
    """``groups`` in ``fit`` are a panel's units, so cross-validation does not pass its own."""
    cov_type: str
    max_lag: int | None = None
    weight_type: str = "precision"

    def _check_labels(self, given: set[str], is_stream: bool) -> None:
        """``given`` has the names of the arguments that are not None."""
        cov_type, uses_time = self.cov_type, self.cov_type in TIME_COV_TYPES
        if "clusters" in given and cov_type != "cluster":
            raise ValueError(f"clusters needs cov_type='cluster', not {cov_type!r}.")
        for name in sorted(given & {"time", "groups"}) if not uses_time else ():
            raise ValueError(
                f"{name} needs cov_type='newey-west' or 'driscoll-kraay', not {cov_type!r}. For "
                "cluster-robust errors, pass clusters."
            )
        required = (
            "clusters" if cov_type == "cluster" else "time" if uses_time and is_stream else ""
        )
        if required and required not in given:
            need = "time with batches or Dask" if uses_time else "label"
            raise ValueError(
                f"cov_type={cov_type!r} needs each row's {need}: pass {required} to fit, or "
                f"batches of (X, y, sample_weight, {', '.join(self._batch_extras)}) to fit_batches."
            )

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.max_lag is not None and self.cov_type not in TIME_COV_TYPES:
            raise ValueError(
                f"max_lag needs cov_type='newey-west' or 'driscoll-kraay', not {self.cov_type!r}."
            )

    def _read_batch(self, batch: Any, schema: Schema | None) -> Dataset:
        data = super()._read_batch(batch, schema)
        if data.extras or self.cov_type != "classical":
            self._check_labels({*data.extras, *(get_cluster_names(data) and ["clusters"])}, True)
        return data

    def _create_source(self, X: Any, y: Any, sample_weight: Any, **extras: Any) -> DataSource:
        extras = {name: value for name, value in extras.items() if value is not None}
        if extras and is_column_list(extras.get("clusters")) and is_dask(X):
            raise TypeError(
                "clusters is a list of columns, which a Dask X cannot partition. Pass them as one "
                "frame or matrix, or pass their names."
            )
        source = super()._create_source(X, y, sample_weight, **extras)
        if extras or self.cov_type != "classical":
            self._check_labels(set(extras), source.dataset is None)
        return source

    def _apply_weight_type(self, inference: Inference, total_weight: float) -> Inference:
        """``total_weight`` is the sum of ``sample_weight`` over the rows that were fitted."""
        is_frequency = self.weight_type == "frequency"
        return apply_frequency_weights(inference, total_weight) if is_frequency else inference

    def _add_covariance(
        self,
        inference: Inference,
        source: DataSource,
        scorer: Scorer,
        nested_parameter_count: int = 0,
    ) -> Inference:
        """The inference with the covariance of ``cov_type``."""
        if self.cov_type == "classical":
            return inference
        if isinstance(inference, LevelInference):
            return add_level_covariance(inference, self.cov_type, source, scorer, self.max_lag)
        return add_robust_covariance(
            inference, self.cov_type, source, scorer, self.max_lag, nested_parameter_count
        )

    def _requires_groups(self) -> bool:
        return self.cov_type in TIME_COV_TYPES
