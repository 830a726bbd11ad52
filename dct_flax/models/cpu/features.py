"""What the processor can multiply. Imports no JAX."""

import numba
from numba.core import codegen

_CHOSEN = numba.config.CPU_FEATURES  # What Numba compiles for, unless that is this processor.
_FEATURES = set((codegen.get_host_cpu_features() if _CHOSEN is None else _CHOSEN).split(","))

HAS_AVX512 = "+avx512f" in _FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _FEATURES
HAS_INT8_PRODUCTS = bool({"+avx512vnni", "+avxvnni"} & _FEATURES)
