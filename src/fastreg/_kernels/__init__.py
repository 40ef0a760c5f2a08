"""Cython kernels: buffers in, status out, no GIL. Each is compiled once per SIMD level."""

import sys

from fastreg._kernels.dispatch import LevelFinder

sys.meta_path.append(LevelFinder())
