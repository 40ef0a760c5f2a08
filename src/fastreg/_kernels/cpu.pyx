"""What the processor can run. Compiled for the baseline alone, so it loads anywhere."""
from fastreg._kernels.simd cimport cpu_has_avx2, cpu_has_avx512


def get_supported_levels():
    """The SIMD levels that this processor runs, slowest first."""
    return ["baseline"] + ["avx2"] * cpu_has_avx2() + ["avx512"] * cpu_has_avx512()
