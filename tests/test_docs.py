import re
from dataclasses import fields
from pathlib import Path

import pytest

import trimtab
from tests.scripted import scripted_model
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


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    linked = {
        page: {
            (page.parent / link).resolve() for link in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
        }
        for page in PAGES
    }
    assert [(page.name, link) for page in PAGES for link in linked[page] if not link.exists()] == []
    assert set(PAGES[1:]) <= linked[PAGES[0]]


def test_the_server_page_states_every_limit():
    page = (ROOT / "docs/server.md").read_text(encoding="utf-8")
    rows = [
        f"| `{flag_for(limit.name)}` | {limit.default:,} | {limit.metadata['counts']} |" for limit in fields(Limits)
    ]
    assert "\n".join(rows) in page


def test_the_deployment_page_names_every_metric():
    with scripted_model() as model:
        exposed = Service(LocalBackend(model, Limits())).metrics.render().decode()
    names = {name for name in re.findall(r"# TYPE (trimtab_\w+)", exposed) if not name.endswith("_created")}
    page = (ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    assert [name for name in sorted(names) if f"`{name}`" not in page] == []
