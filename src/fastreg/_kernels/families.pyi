from fastreg._kernels.glm import LossKernel
from fastreg._runtime.types import Array

MILLS_CENTER: int
MILLS_TERM_COUNT: int

class FamilyKernel(LossKernel):
    link_exponent: float
    uses_observed: bool
    uses_expected: bool

class GaussianKernel(FamilyKernel): ...
class PoissonKernel(FamilyKernel): ...
class GammaKernel(FamilyKernel): ...
class LogitKernel(FamilyKernel): ...
class CLogLogKernel(FamilyKernel): ...
class LogBinomialKernel(FamilyKernel): ...

class TweedieKernel(FamilyKernel):
    def __init__(
        self, sample_weights: Array | None, offsets: Array | None, power: float
    ) -> None: ...

class NegativeBinomialKernel(FamilyKernel):
    def __init__(
        self, sample_weights: Array | None, offsets: Array | None, theta: float
    ) -> None: ...

class ProbitKernel(FamilyKernel):
    def __init__(
        self, sample_weights: Array | None, offsets: Array | None, coefficients: Array
    ) -> None: ...
