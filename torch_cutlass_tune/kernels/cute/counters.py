"""The host's side of counter.cuh."""

import secrets

BYTES = 8
MAX_COUNT = 2**12 - 1

TAG = 2**51 + secrets.randbits(51)
"""Marks a counter that is in use. Stale memory holds it by a chance of about 1 in 10^15."""
