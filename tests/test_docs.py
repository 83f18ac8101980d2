import re
from dataclasses import fields
from pathlib import Path

import pytest
import typer

import trimtab
from tests.scripted import scripted_model
from trimtab.cli.commands import application
from trimtab.knobs.steps import CUSTOM_STEPS
from trimtab.server.limits import Limits, flag_for
from trimtab.server.local import LocalBackend
from trimtab.server.service import Service

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, smol_url, tmp_path, monkeypatch):
    load, steps = trimtab.load, dict(CUSTOM_STEPS)
    monkeypatch.setattr(trimtab, "load", lambda *arguments, **options: load(*arguments, **options | {"threads": 1}))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    try:
        for example in examples(page):
            exec(compile(example.replace("http://127.0.0.1:8080", smol_url), page.name, "exec"), namespace)
    finally:
        CUSTOM_STEPS.clear()
        CUSTOM_STEPS.update(steps)
        for value in namespace.values():
            if isinstance(value, trimtab.Model):
                value.close()


def links(page):
    """The file and the anchor, which may be empty, of each link into the repository."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path.name, anchor) for path, anchor in links(page) if anchor and anchor not in anchors(path)] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_every_page_that_the_source_names_exists():
    sources = [*(ROOT / "src").rglob("*.py"), *(ROOT / "src").rglob("*.toml")]
    # A name in quotes is an example of someone else's file.
    named = {name for source in sources for name in re.findall(r" (docs/[\w-]+\.md)", source.read_text("utf-8"))}
    assert {ROOT / name for name in named} <= set(PAGES)


def test_every_path_on_the_architecture_page_exists():
    paths = re.findall(r"`(\w+/[\w/.]*)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/trimtab" / path).exists()] == []


def test_the_help_states_every_limit():
    parameters = typer.main.get_command(application()).commands["serve"].params
    shown = {each.opts[0]: (each.default, each.help) for each in parameters if not each.hidden}
    for limit in fields(Limits):
        assert shown[flag_for(limit.name)] == (limit.default, limit.metadata["counts"])


def test_the_deployment_page_names_every_metric():
    with scripted_model() as model:
        exposed = Service(LocalBackend(model, Limits())).metrics.render().decode()
    names = {name for name in re.findall(r"# TYPE (trimtab_\w+)", exposed) if not name.endswith("_created")}
    page = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
