"""`trimtab pull`."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument

from trimtab.cli.flags import option
from trimtab.cli.loading import log_to_stderr
from trimtab.errors import ModelError
from trimtab.local.engines.hub_names import split_tag
from trimtab.local.engines.protocol import ENGINES, EngineOptions

_MODEL_HELP = "A Hub id or repo:quant; or a checkpoint's folder, to import."
_log = logging.getLogger(__name__)


def pull(
    models: Annotated[list[str], Argument(help=_MODEL_HELP, metavar="MODEL...")],
    *,
    engine: Annotated[str, option(help=f"What will run it: {', '.join(ENGINES)}.")] = "auto",
    dtype: Annotated[str, option(help="The weights' type: auto, float32, float16 or bfloat16.")] = "auto",
    trust_remote_code: Annotated[bool, option("--trust-remote-code", help="Run code that comes with it.")] = False,
) -> None:
    """Download or update models, and import them, so that they start at once and offline."""
    log_to_stderr("%(message)s")
    options = EngineOptions(engine=engine, dtype=dtype, trust_remote_code=trust_remote_code)
    for model in models:
        _pull(model, options)
        print(f"{model} is ready.")


def _pull(model: str, options: EngineOptions) -> None:
    from trimtab.local.engines import hub

    repo, tag = split_tag(model)
    repo_id = repo.partition("@")[0]
    is_cached = repo_id in hub.cached_ids() and not Path(repo).exists()
    commits = {snapshot.name for snapshot in hub.cached_snapshots(repo)} if is_cached else set()
    try:
        latest = hub.latest_commit(repo) if commits else None
    except ModelError:
        _log.warning("The Hub cannot say whether %s has changed, so the copy that is here stays.", repo)
        latest = None
    if latest is None or commits == {latest}:
        _fetch(model, options)
        return
    _fetch(f"{repo_id}@{latest}:{tag}" if tag else f"{repo_id}@{latest}", options)
    hub.advance(repo, latest)  # Only now, so that the name keeps its old files until the new ones are whole.
    for commit in sorted(commits - {latest}):
        _log.info("An earlier revision stays. To delete it: trimtab rm %s@%s", repo_id, commit)


def _fetch(model: str, options: EngineOptions) -> None:
    """All that loading would fetch or import. A language model is not loaded, since it may not fit this machine."""
    from trimtab.local.engines import on_chosen_engine
    from trimtab.local.engines.embedding import open_embedding_engine
    from trimtab.local.engines.embedding.sources import has_recipe

    def for_llamacpp() -> object:
        from trimtab.local.engines.llamacpp.projectors import projector_for
        from trimtab.local.engines.llamacpp.sources import gguf_for

        return gguf_for(model, options.dtype, trusted=options.trust_remote_code), projector_for(model, options)

    def for_transformers() -> object:
        from trimtab.local.engines.transformers.loading import folder_for

        return folder_for(model, options)

    if has_recipe(model):
        open_embedding_engine(model, options).close()
    else:
        on_chosen_engine(model, options.engine, for_llamacpp, for_transformers)
