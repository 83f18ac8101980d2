"""A plug-in has only the sampler, so it must refuse a knob of another scope, even one that it has never heard of."""

import pytest

from tests.vllm.engine import PLAIN, params_with
from trimtab import KnobError, Knobs
from trimtab.apis.vllm.upstream import plugin_takes
from trimtab.knobs.declaration import KNOBS, OUTPUT, Declaration, Knob
from trimtab.knobs.names import SPELLINGS
from trimtab.knobs.rules import FLAG
from trimtab.plugins.vllm import admission
from trimtab.transformers import KnobsProcessor


@pytest.fixture(params=["loop", "text"])
def _new_knob(request, monkeypatch):
    knob = Knob(FLAG, False, OUTPUT, request.param, "Declared after the plug-ins were written.")
    knob.name = "novelty"
    monkeypatch.setattr(Declaration, knob.name, knob, raising=False)
    monkeypatch.setitem(KNOBS, knob.name, knob)
    monkeypatch.setitem(SPELLINGS, knob.name, (knob.name, 0))


pytestmark = pytest.mark.usefixtures("_new_knob")


def test_generate_refuses_it():
    with pytest.raises(KnobError, match=r"^novelty=True: needs Trimtab's own loop"):
        KnobsProcessor(Knobs(novelty=True, top_k=3), model=None, tokenizer=None)


def test_vllm_refuses_it_unless_it_is_off():
    admission.admit(params_with({"novelty": False}), PLAIN)
    with pytest.raises(KnobError, match=r"^novelty=True: cannot be done"):
        admission.admit(params_with({"novelty": True, "top_k": 3}), PLAIN)


def test_a_gateway_does_not_hand_it_to_the_plugin():
    assert not plugin_takes("novelty")
