"""Where Trimtab keeps what it makes: imported models and compiled kernels."""

import os
from pathlib import Path

from platformdirs.unix import Unix


def cache_folder() -> Path:
    default = Unix("trimtab").user_cache_dir  # On every system, as the Hugging Face cache is.
    return Path(os.path.expanduser(os.environ.get("TRIMTAB_CACHE") or default))  # noqa: PTH111 - Path's own can raise.
