"""Read settings files into knobs."""

from trimtab.apis.settings import Settings, load_preset, parse_settings, read_settings, settings_of

__all__ = ["Settings", "load_preset", "parse_settings", "read_settings", "settings_of"]
