"""What all the tables of "CNNs for JPEGs" have in common."""

from functools import partial

from dct_flax.reproduce.grid import GAIN, Entry

SCHEDULE = "120 epochs, batch 128, rate 0.05"
LABELS = {
    "resnet50": "ResNet-50",
    "upsampling_rfa": "Upsampling-RFA",
    "upsampling_rfa_fbs32": "Upsampling-RFA + FBS 32",
    "upsampling_rfa_fbs16": "Upsampling-RFA + FBS 16",
    "upsampling_rfa_lp": "Upsampling-RFA + LP",
    "upsampling_rfa_la": "Upsampling-RFA + LA",
    "upsampling_rfa_ccpp": "Upsampling-RFA + CCPP",
    "upsampling_rfa_ccpp_skip2": "Upsampling-RFA + CCPP, skip 2",
    "upsampling_rfa_ccpp_skip3": "Upsampling-RFA + CCPP, skip 3",
    "upsampling_rfa_ccpp_skip4": "Upsampling-RFA + CCPP, skip 4",
    "deconvolution_rfa": "Deconvolution-RFA",
    "lc_rfa": "LC-RFA",
    "lc_rfa_y": "LC-RFA Y",
    "lc_rfa_ccpp32": "LC-RFA + CCPP 32",
    "lc_rfa_ccpp16": "LC-RFA + CCPP 16",
    "lc_rfa_ccpp32_skip2": "LC-RFA + CCPP 32, skip 2",
    "lc_rfa_ccpp16_skip2": "LC-RFA + CCPP 16, skip 2",
}


def with_gains(accuracies: list[Entry]) -> list[Entry]:
    """Adds a column of each row's difference from the first."""
    first = accuracies[0]
    gain = partial(Entry, column="Difference", measure=GAIN, baseline=first.setting)
    return accuracies + [
        gain(entry.row, setting=entry.setting, paper=round(entry.paper - first.paper, 2))
        for entry in accuracies
        if entry.paper and first.paper
    ]
