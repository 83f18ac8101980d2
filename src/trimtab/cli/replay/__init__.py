"""`trimtab replay`: making recorded requests again, and saying what differs."""

from trimtab.cli.replay.command import replay

__all__ = ["replay"]
