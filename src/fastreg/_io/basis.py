"""The expansion of a design, a schema or a dataset in a basis.

A categorical column is not expanded. Its indicators follow the basis, so that each category adds
a constant to the fitted surface.
"""

from dataclasses import replace

from fastreg._design.base import Design
from fastreg._design.basis.base import Basis, BasisDesign
from fastreg._design.composite import CompositeDesign, split_categorical
from fastreg._io.dataset import Dataset
from fastreg._io.schema import Schema


def get_numeric_columns(schema: Schema) -> list[int]:
    categorical = {feature.column for feature in schema.categoricals}
    return [column for column in range(schema.n_features) if column not in categorical]


def has_sparse_inputs(data: Dataset) -> bool:
    """Whether the numeric columns are sparse, and not only the indicators of categories."""
    return data.X.access != "blocks" and not data.schema.categoricals


def split_numeric_and_categorical(design: Design, schema: Schema) -> tuple[Design, list[Design]]:
    """The numeric columns of a design, and the indicators of each categorical column."""
    if not schema.categoricals:
        return design, []
    numeric, categorical = split_categorical(design)
    if not numeric:
        raise ValueError("A basis needs a numeric column, but every column of X is categorical.")
    return CompositeDesign(numeric), categorical


def expand_design(design: Design, schema: Schema, basis: Basis) -> Design:
    numeric, indicators = split_numeric_and_categorical(design, schema)
    expanded = BasisDesign(numeric, basis)
    return CompositeDesign([expanded, *indicators]) if indicators else expanded


def expand_schema(schema: Schema, basis: Basis) -> Schema:
    """The schema of a frame of the basis functions, followed by the categorical columns."""
    inputs = schema.input_names
    names = basis.get_names([inputs[column] for column in get_numeric_columns(schema)])
    categoricals = [
        replace(f, column=column) for column, f in enumerate(schema.categoricals, len(names))
    ]
    names += [inputs[feature.column] for feature in schema.categoricals]
    return Schema(len(names), tuple(names), tuple(categoricals), schema.flat_target)


def expand_dataset(data: Dataset, basis: Basis) -> Dataset:
    """The dataset in a basis. Scan the original for NaN first, so that errors name its columns."""
    design = expand_design(data.X, data.schema, basis)
    return replace(data, X=design, schema=expand_schema(data.schema, basis))
