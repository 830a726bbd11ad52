"""Cropping, resizing, flipping and changing chroma subsampling on 8 x 8 blocks.

Together they are one linear map along each axis: R, the matrix of an antialiased filter.
With D the DCT, output block j is the sum over a few input blocks i of (D R_ji D^T) C_i, so the
input is never decoded. With the identity for either D, the same code takes or gives pixels.
"""
