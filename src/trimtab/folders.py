"""Where Trimtab keeps what it makes: imported models and compiled kernels."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trimtab")
    return Path(os.path.expanduser(os.environ.get("TRIMTAB_CACHE") or default))  # noqa: PTH111 - Path's own can raise.
