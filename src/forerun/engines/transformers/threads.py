"""torch's workers, which belong to whichever thread called it."""

import ctypes

_PAUSE_SOFT = 1


def dismiss_workers() -> None:
    """End the calling thread's OpenMP workers. torch starts new ones if that thread needs them again.

    With more workers than cores, idle ones included, GNU OpenMP sleeps between operations instead of
    spinning. That costs the loop's thread a sixth of its speed.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_PAUSE_SOFT)
