"""The costs that "CNNs for JPEGs" prints (Tables VI to IX), to show beside our counts."""

from typing import NamedTuple


class Published(NamedTuple):
    gflops: float  # The paper's word. The figures are multiply-accumulates.
    params_millions: float


# For a 224 x 224 crop and 1000 classes.
PUBLISHED = {
    "resnet50": Published(3.86, 25.6),
    "upsampling_rfa": Published(5.40, 28.4),
    "deconvolution_rfa": Published(5.39, 28.4),
    "lc_rfa": Published(5.11, 27.4),
    "lc_rfa_y": Published(5.14, 27.6),
    "upsampling_rfa_fbs32": Published(3.68, 26.2),
    "upsampling_rfa_fbs16": Published(3.18, 25.6),
    "upsampling_rfa_lp": Published(3.20, 25.6),
    "upsampling_rfa_la": Published(3.20, 25.6),
    "upsampling_rfa_ccpp": Published(3.20, 25.6),
    "upsampling_rfa_ccpp_skip2": Published(2.86, 25.1),
    "upsampling_rfa_ccpp_skip3": Published(8.26, 23.9),
    "upsampling_rfa_ccpp_skip4": Published(10.76, 15.8),
    "lc_rfa_ccpp32": Published(3.14, 24.7),
    "lc_rfa_ccpp16": Published(3.13, 24.7),
    "lc_rfa_ccpp32_skip2": Published(2.91, 24.4),
    "lc_rfa_ccpp16_skip2": Published(2.90, 24.4),
}
