"""GPUs by the names that people know them by."""

from typing import NamedTuple


class Card(NamedTuple):
    mebibytes: int  # as its driver reports them, which can be well below the figure on the box
    capability: tuple[int, int]


CARDS = {
    "t4": Card(15360, (7, 5)),
    "a10": Card(23028, (8, 6)),
    "a10g": Card(23028, (8, 6)),
    "a40": Card(46068, (8, 6)),
    "a100": Card(81920, (8, 0)),
    "a100-40": Card(40960, (8, 0)),
    "a6000": Card(49140, (8, 6)),
    "l4": Card(23034, (8, 9)),
    "l40": Card(46068, (8, 9)),
    "l40s": Card(46068, (8, 9)),
    "h100": Card(81559, (9, 0)),
    "h200": Card(143771, (9, 0)),
    "b200": Card(183359, (10, 0)),
    "rtx3090": Card(24576, (8, 6)),
    "rtx4090": Card(24564, (8, 9)),
    "rtx5090": Card(32607, (12, 0)),
}
