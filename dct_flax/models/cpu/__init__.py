"""The networks' heavy layers as Numba kernels, which XLA calls on a CPU."""
