"""From a JPEG file's bytes to its DCT coefficients. Section numbers are those of ITU-T T.81.

Numba checks no bounds, so each index in this package is safe by construction on any input.
"""
