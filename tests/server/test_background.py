import os
import sys
import threading

import pytest

from tests.serving import wait_until
from trimtab.server import local


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a niceness for each thread")
def test_planning_yields_the_processor_to_the_engine(rig, monkeypatch):
    server = rig()
    niceness = {}
    plan = server.model.planner.plan

    def planning(request):
        niceness["planner"] = os.nice(0)
        return plan(request)

    monkeypatch.setattr(server.model.planner, "plan", planning)
    server.engine.fault = lambda call: niceness.update(engine=os.nice(0))
    server.complete()
    assert niceness == {"engine": os.nice(0), "planner": min(os.nice(0) + 5, 19)}


def test_the_vocabulary_is_indexed_for_constraints_only_in_a_lull(rig, monkeypatch):
    compiled = threading.Event()
    monkeypatch.setattr(local, "compile_grammar", lambda knobs, tokenizer: compiled.set())
    monkeypatch.setattr(local, "_LULL", 0.01)
    monkeypatch.setattr(local.LocalBackend, "_waiting", lambda self: 1)
    rig()
    assert not compiled.wait(0.2)
    monkeypatch.setattr(local.LocalBackend, "_waiting", lambda self: 0)
    wait_until(compiled.is_set)
