"""The meanings in which Paceline and Accelerate differ. The drop-in has Accelerate's."""

from typing import NamedTuple


class Conventions(NamedTuple):
    averages: bool = False
    """The gradient is the plain mean of the processes' own, and no loss is weighted."""
    shares_randomness: bool = True
    """All processes have one random stream in common, and each another of its own."""
    has_global_statistics: bool = True
    """BatchNorm sees the global batch."""
    cuts_sequences: bool = True
    """Under context parallelism the script sees whole sequences, and does not cut them itself."""


ACCELERATES = Conventions(averages=True, shares_randomness=False, has_global_statistics=False, cuts_sequences=False)
