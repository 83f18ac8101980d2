"""The seed of a request that has none."""

import secrets


def fresh_seed() -> int:
    """Within 53 bits, so that a JavaScript client can send it back unchanged."""
    return secrets.randbits(53)
