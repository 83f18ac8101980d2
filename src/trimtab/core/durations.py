"""Lengths of time, as Ollama's `keep_alive` and HTTP's Retry-After write them."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress

from trimtab.errors import bad_field

FOREVER = math.inf
LONGEST = 100 * 365 * 86400  # Seconds. Anything longer means for ever, and might not fit a date.
_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:[0-9]++\.?[0-9]*+|\.[0-9]++)"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"


def seconds_in(duration: object, where: str) -> float:
    """A number of seconds, or a text such as "5m" or "1h30m". Less than zero means for ever."""
    seconds = math.nan
    if isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    elif isinstance(duration, str) and re.fullmatch(rf"-?{_NUMBER}", duration):
        seconds = float(duration)
    elif isinstance(duration, str) and re.fullmatch(rf"-?(?:{_PART})+", duration):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, duration))
        if duration.startswith("-"):
            seconds = -seconds
    if seconds < 0 or seconds > LONGEST:
        return FOREVER
    if math.isnan(seconds):
        raise bad_field(where, duration, 'must be seconds, or a time such as "5m" or "1h30m"; -1 is for ever')
    return float(seconds)


def seconds_to_wait(retry_after: str | None) -> int | None:
    """A Retry-After header holds seconds or a date."""
    if retry_after is None:
        return None
    with suppress(ValueError, OverflowError):
        return max(math.ceil(float(retry_after)), 0)
    from email.utils import parsedate_to_datetime  # Slow to import, and seldom needed.

    with suppress(ValueError, OverflowError):
        return max(math.ceil(parsedate_to_datetime(retry_after).timestamp() - time.time()), 0)
    return None
