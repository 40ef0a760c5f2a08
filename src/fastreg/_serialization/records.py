"""What a file holds for each class other than the estimators. The rules of layouts.py apply."""

from typing import Any

from fastreg._design.basis.polynomial import PolynomialExpansion
from fastreg._design.basis.radial import RBFExpansion
from fastreg._design.basis.splines import SplineExpansion
from fastreg._estimators.fixed_effects import AbsorbedFit
from fastreg._inference.additive.posterior import AdditivePosterior, build_additive_posterior
from fastreg._inference.inference import Inference
from fastreg._inference.instrument_tests import InstrumentTests
from fastreg._inference.level_inference import LevelInference
from fastreg._inference.level_meat import LevelMeat
from fastreg._inference.level_whitening import LevelWhitening
from fastreg._inference.multinomial import MultinomialInference
from fastreg._inference.partial_inference import PartialInference
from fastreg._inference.quantile import QuantileInference
from fastreg._inference.whitening import Whitening
from fastreg._io.fixed_effect import FixedEffect
from fastreg._io.formula.first_stage import FirstStageSchema, build_first_stage_schema
from fastreg._io.formula.schema import Coding, FormulaSchema, build_formula_schema
from fastreg._io.frame_format import ColumnType, OutputColumn
from fastreg._io.keys import GroupKeys
from fastreg._io.row_keys import RowKeys
from fastreg._io.schema import CategoricalFeature, DateColumn, Schema
from fastreg._moments.basis import BasisMoments
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments
from fastreg._reporting.cv_result import CVResult
from fastreg._reporting.path import Path
from fastreg._serialization.fields import Field, Layout, create_fields, create_layout
from fastreg._solvers.loess.model import LoessModel, create_smoother, smooth_within_tol
from fastreg._solvers.loess.neighbors import LocalFitOptions
from fastreg._solvers.loess.training_data import TrainingData
from fastreg._solvers.multi_fit.grouped import SolverSettings, UndeterminedFits
from fastreg._solvers.multi_fit.result import FitArrays
from fastreg._solvers.sgd.state import Coefficients, RunningMoments, SGDState
from fastreg._solvers.subset.search import SubsetPath


def _build_loess_model(**fields: Any) -> LoessModel:
    """A mesh only speeds up the evaluation of the model, so it is rebuilt instead of saved."""
    training, mesh = fields["training"], None
    if fields["tol"] is not None:
        smoother = create_smoother(training, fields["options"], fields["robustness"])
        _, mesh, _ = smooth_within_tol(smoother, training.points, 1, fields["tol"])
    return LoessModel(mesh=mesh, **fields)


def _derive_cluster_df(fields: dict[str, Any]) -> int | None:
    """A clustered GLM in a file without ``cluster_df`` used normal quantiles, and keeps them."""
    is_normal = fields["n_clusters"] is None or fields["has_known_scale"]
    return None if is_normal else fields["n_clusters"] - 1


RECORDS = {
    "columns": create_layout(
        Schema,
        count=Field("int", "n_features"),
        names="tuple of text | none",
        categories=Field("tuple of category", "categoricals"),
        flat_target="bool",
        target_names="tuple of text | none",
        date_columns=Field("tuple of date_column", default=()),
        has_integer_labels=Field("bool", default=True),
        response_name=Field("text | none", default=None),
    ),
    "formula_columns": Layout(
        FormulaSchema,
        create_fields(
            formula=Field("text", "text"),
            dot_columns="tuple of text",
            date_columns="tuple of date_column",
            categories=Field("tuple of category", "features"),
            parameters="tuple of tuple of float",
            terms=Field("tuple of formula_term", "codings"),
            flat_target="bool",
            target_names="tuple of text | none",
            response_name="text | none",
        ),
        build_formula_schema,
    ),
    "formula_term": create_layout(
        Coding, term="int", contrasts="tuple of bool", drops_first_cell="bool"
    ),
    "fit_arrays": create_layout(FitArrays, values="float[v, k, n]", row_counts="int[k, n]"),
    "group_keys": create_layout(GroupKeys, names="tuple of text", columns="tuple of output_column"),
    "output_column": create_layout(
        OutputColumn, values="label[v]", indices="int[n] | none", type="column_type"
    ),
    "column_type": create_layout(
        ColumnType,
        name="text",
        time_zone="text | none",
        categories="label[c] | none",
        parameters="tuple of text",
    ),
    "undetermined_fits": create_layout(
        UndeterminedFits, indices="int[u]", moments="float[u, s]", settings="solver_settings"
    ),
    "solver_settings": create_layout(
        SolverSettings, precision="float[p]", alpha="float", fit_intercept="bool"
    ),
    "row_keys": create_layout(
        RowKeys,
        groups="group_keys | none",
        group_codes="int[n] | none",
        time="output_column | none",
        time_name="text",
        index_levels="tuple of output_column",
        index_names="tuple of label",
    ),
    "date_column": create_layout(DateColumn, column="int", origin="int", has_time_zone="bool"),
    "category": create_layout(
        CategoricalFeature,
        column="int",
        levels="tuple of label",
        shares=Field("tuple of float", "fractions"),
        drops_first="bool",
    ),
    "moments": create_layout(
        Moments,
        columns=Field("columns", "schema"),
        n_targets="int",
        n_samples="int",
        n_dropped="int",
        total_weight="float",
        log_weight_sum="float",
        is_weighted="bool",
        mean=Field("float[m]", "origin"),
        mean_remainder=Field("float[m]", "offset"),
        products="float[m, m]",
        is_factored="bool",
        precision="float[m]",
    ),
    "design": create_layout(
        Whitening,
        has_intercept="bool",
        total_weight="float",
        mean=Field("float[p]", "origin"),
        mean_remainder="float[p]",
        squares=Field("float[p]", "sums_of_squares"),
        precision="float[p]",
        independent=Field("int[r]", "basis_columns"),
        triangle=Field("float[r, r]", "r_factor"),
        null_space="float[p, d] | none",
    ),
    "inference": create_layout(
        Inference,
        design=Field("design", "whitening"),
        coef="float[p, k]",
        level=Field("float[k]", "target_mean"),
        deviance="float[k]",
        n_samples="int",
        df_resid="float",
        log_weight_sum="float",
        is_weighted="bool",
        has_known_scale="bool",
        cov_type="text",
        robust_cov=Field("float[k, q, q] | none", "meat"),
        n_clusters="int | none",
        cluster_df=Field("int | none", default=_derive_cluster_df),
        unidentified_directions=Field("float[q, d] | none", default=None),
        pearson_dispersion=Field("float | none", default=None),
        cluster_names=Field("tuple of text", default=()),
        cluster_counts=Field("tuple of int", default=()),
        indefinite_cov=Field("float[k, q, q] | none", "indefinite_meat", default=None),
        max_lag=Field("int | none", default=None),
        n_periods=Field("int | none", default=None),
        has_frequency_weights=Field("bool", default=False),
        n_absorbed=Field("int", default=0),
        total_squares=Field("float[k] | none", default=None),
        column_fingerprints=Field("float[m] | none", default=None),
    ),
    "fixed_effect": create_layout(
        FixedEffect,
        variables="tuple of text",
        levels="tuple of label[n]",
        estimates="float[n, k]",
        mean="float[k]",
        null_values="float[n] | none",
    ),
    "absorbed": create_layout(
        AbsorbedFit,
        effects="tuple of fixed_effect",
        level_counts="tuple of int",
        n_singletons="int",
        total_squares="float[k]",
        n_separated=Field("int", default=0),
    ),
    "instrument_tests": create_layout(
        InstrumentTests,
        instrument_rank="int",
        overidentification_df="int",
        wu_hausman_df="int",
        first_stage_f="float[d]",
        first_stage_pvalues="float[d]",
        conditional_f="float[d]",
        classical_conditional_f="float[d]",
        partial_r2="float[d]",
        overidentification="float[k]",
        wu_hausman="float[k]",
    ),
    "cross_validation": create_layout(
        CVResult,
        params="list of parameters",
        loss="text",
        mean="float[c]",
        se="float[c]",
        fold_errors="float[c, f] | none",
        train_error="float[c] | none",
        best_index="int",
        one_se_index="int",
    ),
    "penalty_path": create_layout(
        Path,
        columns=Field("columns", "schema"),
        alphas="float[c]",
        coefs="float[...]",
        intercepts="float[...]",
        df="float[...] | int[...]",
        dual_gaps="float[...]",
        scales=Field("float[p] | none", default=None),
        missing="text",
        unknown="text",
    ),
    "subset_path": create_layout(
        SubsetPath,
        sizes="int[c]",
        supports="bool[c, m]",
        coefs="float[c, p]",
        intercepts="float[c]",
        rss="float[c]",
        df="float[c] | int[c]",
        scores="float[c]",
    ),
    "polynomial_basis": create_layout(
        PolynomialExpansion,
        degree="int",
        interactions="bool | text",
        center="float[m]",
        scale="float[m]",
        legendre="bool",
    ),
    "radial_basis": create_layout(
        RBFExpansion, centers="float[c, m]", widths="float[c]", scales="float[m]"
    ),
    "spline_basis": create_layout(SplineExpansion, knots="float[m, k]", degree="int"),
    "additive_fit": Layout(
        AdditivePosterior,
        create_fields(
            columns=Field("columns", "schema"),
            n_splines=Field("int", "spline_count"),
            ranges="float[b, m]",
            spline_means="float[w]",
            column_origin="float[w]",
            coef="float[p]",
            shifted_intercept="float",
            smoothing="float[s]",
            gram="float[p, p]",
            unscaled_covariance="float[q, q]",
            aliased="bool[p]",
            pearson_statistic="float",
            n_samples="int",
            has_known_scale="bool",
            is_weighted="bool",
        ),
        build_additive_posterior,
    ),
    "basis_moments": create_layout(
        BasisMoments,
        columns=Field("columns", "schema"),
        basis="polynomial_basis | radial_basis",
        moments="moments",
    ),
    "loess_rows": create_layout(
        TrainingData,
        points="float[m, n]",
        origin="float[m]",
        scale="float[m]",
        y="float[n]",
        level=Field("float", "y_center"),
        weights="float[n]",
        is_weighted="bool",
        rows=Field("int[n] | none", "row_indices"),
        bandwidth_unit="float",
        spread=Field("float", "y_scale"),
    ),
    "loess_method": create_layout(
        LocalFitOptions, span="float", bandwidth="float | none", degree="int", kernel="text"
    ),
    "loess_fit": Layout(
        LoessModel,
        create_fields(
            rows=Field("loess_rows", "training"),
            method=Field("loess_method", "options"),
            robustness="float[n] | none",
            fitted="float[n]",
            tol="float | none",
            error="float",
        ),
        _build_loess_model,
    ),
    "coefficients": create_layout(Coefficients, coef="float[p]", intercept="float"),
    "column_moments": create_layout(
        RunningMoments, n_samples="int", total_weight="float", mean="float[m]", variance="float[m]"
    ),
    "sgd_progress": create_layout(
        SGDState,
        seen=Field("column_moments", "moments"),
        estimate="coefficients",
        iterate="coefficients",
        n_steps="int",
        n_averaged="float",
        epsilon="float",
        l1_offered=Field("float", "l1_cumulative"),
        l1_taken=Field("float[p]", "l1_applied"),
    ),
}

RECORDS["multinomial_inference"] = create_layout(
    MultinomialInference,
    **RECORDS["inference"].fields,
    column_design=Field("design", "design_whitening"),
    step_origin="float[j]",
    step_transform="float[s, t] | none",
    contrasts="float[c, s]",
)
RECORDS["quantile_inference"] = create_layout(
    QuantileInference, **RECORDS["inference"].fields, direction_counts="tuple of int"
)
_LEVELS = create_fields(start="int", level_weights="float[l]", level_means="float[l, o]")
RECORDS["level_moments"] = create_layout(
    LevelMoments,
    **{k: v for k, v in RECORDS["moments"].fields.items() if k not in ("products", "is_factored")},
    **_LEVELS,
    within="float[o, o]",
)
RECORDS["level_design"] = create_layout(
    LevelWhitening,
    level_shrinkage="float[l] | none",
    **{**RECORDS["design"].fields, "independent": Field("int[b]", "basis_columns")},
    **_LEVELS,
)
RECORDS["level_scores"] = create_layout(
    LevelMeat,
    border="float[l, r]",
    signs="float[u]",
    data="float[e]",
    indices="int[e]",
    indptr="int[c]",
)
RECORDS["level_inference"] = create_layout(
    LevelInference,
    **{**RECORDS["inference"].fields, "unidentified_directions": Field("float[c, d] | none")},
    level_scores=Field("tuple of level_scores", "level_meats"),
)
RECORDS["partial_inference"] = create_layout(
    PartialInference, **RECORDS["inference"].fields, other_columns="int[o]", has_intercept="bool"
)
RECORDS["first_stage_columns"] = Layout(
    FirstStageSchema,
    {**RECORDS["formula_columns"].fields, "endogenous_term": Field("int")},
    build_first_stage_schema,
)
