"""`trimtab probe`: whether an endpoint honours each knob, judged by what it writes."""

from trimtab.cli.probe.command import probe

__all__ = ["probe"]
