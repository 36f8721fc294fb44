"""Settings of glibc's `malloc`."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of `mallopt`
_NEVER, _LARGEST_HEAP_BLOCK = -1, 2**25


def keep_freed_memory() -> None:
    """Keeps the heap from shrinking. Else each step on a CPU gives its activations back, and faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_TRIM_THRESHOLD, _NEVER)
        mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)  # it would rise to this by itself, but no longer does
