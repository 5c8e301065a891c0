"""How far the search trusts a prediction. `python -m benchmarks.tuning` calibrates these."""

from typing import NamedTuple


class Doubts(NamedTuple):
    """Standard deviations of logarithms, but for the last five."""

    compute: float = 0.056
    inside_nodes: float = 0.6  # of each kind of communication there
    across_nodes: float = 0.77
    bubble: float = 0.26
    switch: float = 0.11  # of all layouts that use an axis or an option at all
    slope: float = 0.046  # for each doubling of a size
    alike: float = 0.068  # of layouts that are near each other
    own: float = 0.04  # of one layout alone
    own_waiting: float = 0.43  # and that, for the share of its time in which it waits for others
    memory: float = 0.068  # of one layout's peak
    less_memory: float = 0.22  # of a trainer or a cluster that fits less than Megatron should
    reach: float = 6.0  # in doublings of a size, over which layouts stop being alike
    pipeline_delay: float = 0.12  # expected of any pipeline, whose stages wait for each other
    surprise: float = 0.7  # standard deviations of slowness, beyond which a bad node is suspected
    first_caution: float = 0.49  # the speed that a first launch gives up to be surer to fit
    stop_below: float = 0.038  # as a chance to win
