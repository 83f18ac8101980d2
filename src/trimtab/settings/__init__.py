"""Settings as users keep them."""

from pathlib import Path

from trimtab.knobs import Knobs


def load_preset(preset: str | Path) -> Knobs:
    """The knobs of a built-in preset."""
    return Knobs.preset(str(preset))
