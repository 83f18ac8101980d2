"""Say what some settings would do."""

from trimtab.apis.settings.explanation import explain

__all__ = ["explain"]
