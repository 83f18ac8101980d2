"""The seed of a request that has none."""

import os


def fresh_seed() -> int:
    """Within 53 bits, so that a JavaScript client can send it back unchanged."""
    return int.from_bytes(os.urandom(8)) % 2**53
