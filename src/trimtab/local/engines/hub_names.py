"""How people write a model's name on the Hub, and what they may have meant by one that is not there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from trimtab.errors import ModelError
from trimtab.knobs.names import nearest

MAIN = "main"
_WORD = r"\w[\w.+-]*"
_REPO = re.compile(rf"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>{_WORD}(/{_WORD})*))?")
_SITE = re.compile(r"(https?://)?(www\.)?(hf|huggingface)\.co/")
_PAGE = re.compile(r"(?P<id>[^/]+/[^/]+)/(tree|blob|resolve)/(?P<revision>[^/]+)(/(?P<path>.+))?")
# A word without an owner, or an address in its library.
_OLLAMAS_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*(?<!\.gguf)|((https?://)?(registry\.)?ollama\.(com|ai)|library)/.+")
_OLLAMAS_TAG = re.compile(r"[\d.x]+[bm]\b")  # The number of parameters, as in 7b or 8x7b-instruct.
_NO_TAG = "latest"  # What Ollama puts after a name that has none.
_NOT_OLLAMAS = (
    "Trimtab takes models from Hugging Face, and not by Ollama's names, such as llama3.2:3b. Find a GGUF build at "
    "https://huggingface.co/models?library=gguf, and name it as owner/name-GGUF:Q4_K_M. "
    "For one that Ollama has pulled, give the file after FROM in: ollama show --modelfile NAME"
)


def split_tag(model: str) -> tuple[str, str]:
    """A folder or a repository, and the quantisation or file that follows it, if any."""
    if os.path.isdir(os.path.expanduser(model)):  # noqa: PTH111, PTH112 - unlike pathlib's, these never raise.
        return model, ""
    if _SITE.match(model):
        model = _from_address(model)
    name, colon, tag = model.rpartition(":")
    if not colon or tag.startswith("//"):
        return model, ""
    return name, "" if tag == _NO_TAG else tag


def parse_repo(repo: str) -> tuple[str, str]:
    """The id and the revision."""
    name, tag = split_tag(repo)
    parsed = _REPO.fullmatch(name)
    if parsed is None or tag or name.endswith(".gguf"):
        examples = "owner/name, owner/name:Q4_K_M or owner/name@revision:Q4_K_M"
        raise ModelError(f"{repo} is not a file, a folder, or a Hub id such as {examples}.{advice_on(name, tag)}")
    return parsed["id"], parsed["revision"] or MAIN


def advice_on(missing: str, tag: str, cached_ids: Iterable[str] = ()) -> str:
    """Sentences to append to the news that a name leads nowhere."""
    likely = nearest_id(missing, cached_ids) or _nearest_path(missing)
    if likely and likely != missing:
        return f" Did you mean {likely}?"
    is_ollamas = _OLLAMAS_NAME.fullmatch(missing) or _OLLAMAS_TAG.match(tag)
    return f" {_NOT_OLLAMAS}" if is_ollamas else ""


def nearest_id(typed: str, ids: Iterable[str]) -> str | None:
    """The one that is a slip away, or else one whose owner was left out or mistaken."""
    ids = sorted(ids)
    by_title = {each.rpartition("/")[2]: each for each in ids}
    return nearest(typed, ids) or by_title.get(nearest(typed.rpartition("/")[2], by_title) or "")


def _nearest_path(missing: str) -> str | None:
    folder, name = os.path.split(missing)
    with suppress(OSError, RuntimeError, ValueError):
        models = [path.name for path in Path(folder).expanduser().iterdir() if path.suffix == ".gguf" or path.is_dir()]
        if likely := nearest(name, models):
            return missing.removesuffix(name) + likely
    return None


def _from_address(address: str) -> str:
    """As Ollama takes it, or as a browser shows a repository or one of its files."""
    name = unquote(_SITE.sub("", address, count=1).partition("?")[0]).rstrip("/")
    page = _PAGE.fullmatch(name)
    if page is None:
        return name
    repo = page["id"] if page["revision"] == MAIN else f"{page['id']}@{page['revision']}"
    return f"{repo}:{page['path']}" if page["path"] else repo
