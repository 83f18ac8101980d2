"""Settings as users keep them: files of several programs, read into knobs, explained and translated."""

from trimtab.apis.settings.reading import Settings, load_preset, parse_settings, read_settings, settings_of

__all__ = ["Settings", "load_preset", "parse_settings", "read_settings", "settings_of"]
