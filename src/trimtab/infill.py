"""Infill templates: look one up, list them, or add your own."""

from trimtab.text.infill.registry import detect_template, get_template, load_template, register_template, template_names
from trimtab.text.infill.template import InfillTemplate

__all__ = ["InfillTemplate", "detect_template", "get_template", "load_template", "register_template", "template_names"]
