"""The `trimtab` command. It imports nothing until `main` runs, so that Ctrl-C is handled from the start."""

import sys

_INTERRUPTED = 130  # As a shell reports SIGINT.


def main(arguments: list[str] | None = None) -> None:
    """Exits with 2 for the caller's mistake, 130 for Ctrl-C, and 1 for any other failure."""
    try:
        from trimtab.cli.commands import dispatch

        dispatch(arguments)
    except BaseException as error:
        if not _is_interrupt(error):
            raise
        sys.exit(_INTERRUPTED)


def _is_interrupt(error: BaseException | None) -> bool:
    """An import that is interrupted may raise another error in its place, as NumPy's does."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__cause__
    return error is not None
