"""The moments of basis functions, and their change of basis."""

from dataclasses import dataclass, replace

import numpy as np

from fastreg._design.base import compute_scales
from fastreg._design.basis.base import Basis
from fastreg._design.basis.polynomial import MAX_MONOMIAL_DEGREE, PolynomialExpansion
from fastreg._io.basis import expand_schema
from fastreg._io.schema import CategoricalFeature, Schema
from fastreg._moments.levels import LevelMoments
from fastreg._moments.moments import Moments


@dataclass(eq=False)
class BasisMoments:
    """The moments of expanded rows, with their basis. They merge with ``+`` or ``sum``."""

    basis: Basis
    moments: Moments
    schema: Schema
    """Of the rows before they were expanded."""

    @property
    def n_samples(self) -> int:
        return self.moments.n_samples

    @property
    def n_dropped(self) -> int:
        return self.moments.n_dropped

    def encoded(self, factors: tuple[CategoricalFeature, ...]) -> BasisMoments:
        """With the indicators of ``factors``, which have all the levels that these rows have."""
        schema = replace(self.schema, categoricals=factors)
        moments = self.moments.encoded(expand_schema(schema, self.basis).categoricals)
        return BasisMoments(self.basis, moments, schema)

    def __add__(self, other: BasisMoments) -> BasisMoments:
        if not isinstance(other, BasisMoments) or type(other.basis) is not type(self.basis):
            return NotImplemented
        self.basis.check_same_span(other.basis)
        weight, other_weight = self.moments.total_weight, other.moments.total_weight
        fraction = weight / (weight + other_weight) if other_weight else 1.0
        basis = self.basis.merge(fraction, other.basis)
        moments = convert_moments(self.moments, self.basis, basis)
        moments = moments + convert_moments(other.moments, other.basis, basis)
        return BasisMoments(basis, moments, self.schema.merge(fraction, other.schema))

    def __radd__(self, other: object) -> BasisMoments:
        """Lets ``sum`` start from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented


def convert_moments(moments: Moments, source: Basis, target: Basis) -> Moments:
    """Moments in ``target``, from those in ``source``, which has the same span."""
    if source is target or not moments.n_samples or not isinstance(target, PolynomialExpansion):
        return moments
    assert isinstance(source, PolynomialExpansion)
    if isinstance(moments, LevelMoments):
        parts = moments.within, moments.level_means, moments.origin[moments.other_columns]
        rows, constants = target.convert_columns(np.vstack(parts), source)
        rows[-1, : target.size] += constants
        within, means = np.split(rows[:-1], [len(moments.within)])
        return replace(moments, within=within, level_means=means).update_means(rows[-1])
    # Cross-products lose twice the digits that an R factor does, which only low degrees allow.
    is_factored = moments.is_factored or target.order > MAX_MONOMIAL_DEGREE or target.legendre
    products = moments.triangle if is_factored else moments.products
    rows = np.vstack([products, moments.origin, moments.offset])
    rows, constants = target.convert_columns(rows, source)
    products, (origin, offset) = rows[:-2], np.array(rows[-2:], order="C")
    origin[: target.size] += constants
    if is_factored:
        products = np.asfortranarray(products)
    else:
        products = np.ascontiguousarray(target.convert_columns(products.T, source)[0])
    return replace(
        moments, origin=origin, offset=offset, products=products, is_factored=is_factored
    )


def standardize_basis(moments: Moments, basis: PolynomialExpansion) -> PolynomialExpansion:
    """The Legendre basis that a fit to these rows alone would have had."""
    p, unit = len(basis.center), basis.scale * (3**0.5 if basis.legendre else 1)
    mean, variance = moments.mean[:p], moments.squares[:p] / moments.total_weight
    center, scale = basis.center + unit * mean, unit * compute_scales(mean, variance)
    return replace(basis, center=center, scale=scale, legendre=True)
