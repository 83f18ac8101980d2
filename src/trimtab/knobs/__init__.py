"""The knobs: their declaration, their check, stages and presets."""

from trimtab.knobs.declaration import CONSTRAINTS, KNOBS, Knob
from trimtab.knobs.knobs import Knobs
from trimtab.knobs.steps import History, register_step

__all__ = ["CONSTRAINTS", "KNOBS", "History", "Knob", "Knobs", "register_step"]
