"""Real models, tiny ones, in a pool that has the memory for only some of them."""

import gc
from contextlib import ExitStack

import httpx
import pytest

from tests.engines import tiny
from tests.engines.conftest import hub, import_cache  # noqa: F401
from tests.serving import serve
from trimtab import ModelError, load
from trimtab.errors import NoRoomError
from trimtab.local.engines import account, needs
from trimtab.local.engines.account import ACCOUNT, OWN_BYTES
from trimtab.local.engines.protocol import EngineOptions
from trimtab.server.limits import Limits
from trimtab.server.opening import local_models
from trimtab.server.specs import ModelSpec

pytestmark = pytest.mark.usefixtures("import_cache")
SMALL = {"context": 256, "slots": 1, "threads": 1}


@pytest.fixture(autouse=True)
def _empty_account(monkeypatch):
    """Other tests' models are still open."""
    for name, value in vars(account.Account()).items():
        monkeypatch.setattr(ACCOUNT, name, value)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("memory"), "llama")


@pytest.fixture
def memory_for(file):
    return lambda models: OWN_BYTES + int(models * needs.language_need(str(file), EngineOptions(**SMALL)).size)


@pytest.fixture
def server(file):
    """Returns a function that asks a model, and gives the reply and the models that are loaded after it."""

    def start(memory, most_loaded=9, **options_by_name):
        specs = []
        for name, options in options_by_name.items():
            source = str(options.pop("model", file))
            specs.append(ModelSpec(name, source, SMALL | {"memory": memory} | options))
        pool = stack.enter_context(local_models(specs, most_loaded, None, Limits()))
        http = stack.enter_context(httpx.Client(base_url=stack.enter_context(serve(pool)), trust_env=False, timeout=60))

        def ask(name):
            reply = http.post("/v1/completions", json={"model": name, "prompt": "x", "max_tokens": 1})
            return reply, "".join(model.name for model in pool.listing() if model.loaded)

        return ask

    with ExitStack() as stack:
        yield start


def test_the_stalest_idle_model_makes_room(server, memory_for):
    ask = server(memory_for(2.5), a={}, b={}, c={})
    assert [ask(name)[1] for name in "abacb"] == ["a", "ab", "ab", "ac", "bc"]


def test_spare_cells_keep_no_neighbour_out(server, tmp_path):
    folder = tiny.write_llama(tmp_path / "long", max_position_embeddings=65_536)
    options = {"context": 16_384, "slots": 4}
    one = needs.language_need(str(folder), EngineOptions(**options)).size
    ask = server(OWN_BYTES + int(3.01 * one), **{name: options | {"model": folder} for name in "abc"})
    assert [ask(name)[1] for name in "abc"] == ["a", "ab", "abc"]


def test_a_draft_model_counts(server, memory_for, file):
    ask = server(memory_for(2.5), a={}, b={"draft": str(file)})
    assert [ask(name)[1] for name in "ab"] == ["a", "b"]


def test_a_model_that_cannot_fit_or_cannot_load_evicts_nobody(server, memory_for, file, tmp_path):
    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(file.read_bytes())
    ask = server(memory_for(1.5), 1, a={}, large={"draft": str(file)}, damaged={"model": damaged})
    ask("a")
    damaged.write_bytes(file.read_bytes()[:-1000])
    reply, loaded = ask("large")
    assert (reply.status_code, reply.json()["error"]["code"], loaded) == (503, "out_of_memory", "a")
    assert "large cannot be loaded: the model needs" in reply.text
    reply, loaded = ask("damaged")
    assert (reply.status_code, loaded) == (500, "a")


def test_an_import_waits_for_room_too(server, memory_for, tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.local.engines.llamacpp.importer.import_bytes", lambda folder: 1000)
    ask = server(memory_for(9), a={}, b={"model": tiny.write_llama(tmp_path / "b")})
    ask("a")
    free = OWN_BYTES + ACCOUNT.claimed + 500
    monkeypatch.setattr(account, "free_memory", lambda: free)
    monkeypatch.setattr(account, "held_memory", lambda: 0)
    reply, loaded = ask("b")
    assert (reply.status_code, loaded) == (200, "b")


def test_a_second_model_of_a_program_is_cut_to_the_room_or_refused(tmp_path):
    folder = tiny.write_llama(tmp_path / "long", max_position_embeddings=65_536)
    options = {"memory": OWN_BYTES + 32 * 2**20, "slots": 1, "threads": 1}
    with load(folder, **options) as first, load(folder, **options) as second:
        assert 65_536 > first.context > second.context
        with pytest.raises(NoRoomError, match="the other models leave"):
            load(folder, context=first.context, **options)
    assert ACCOUNT.claimed == 0


def test_on_transformers_the_context_is_the_models_own_as_far_as_it_fits(tmp_path):
    folder = tiny.write_llama(tmp_path / "long", max_position_embeddings=65_536)
    options = {"engine": "transformers", "device": "cpu", "repeatable": False}
    with load(folder, memory="64G", **options) as model:
        assert model.context == 65_536
        whole = ACCOUNT.claimed
    assert 2048 < needs.language_need(str(folder), EngineOptions(memory=OWN_BYTES + whole, **options)).context < 65_536
    with pytest.raises(NoRoomError):
        load(folder, memory="300M", **options)
    gc.collect()
    assert ACCOUNT.claimed == 0


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("owner/mistyped", {}, "owner/mistyped"),
        ("owner/model:Q9", {}, "cannot be quantised to 'Q9'"),
        ("owner/model", {"draft": "owner/mistyped"}, "owner/mistyped"),
        ("owner/translator", {"engine": "llamacpp"}, "not a causal language model"),
        ("{tmp}/cut.gguf", {}, "cannot load"),
        ("{tmp}/translator/config.json", {}, "not a GGUF file"),
    ],
)
def test_a_name_that_can_never_load_stops_the_start(tmp_path, hub, file, source, options, cause):  # noqa: F811
    hub.repos["owner/model"] = tiny.write_llama(tmp_path / "model")
    hub.repos["owner/translator"] = tiny.write_llama(tmp_path / "translator", architectures=["MarianMTModel"])
    (tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-1000])
    specs = [ModelSpec("good", "owner/model"), ModelSpec("bad", source.format(tmp=tmp_path), options)]
    with pytest.raises(ModelError, match=f"the model bad cannot be served: .*{cause}"):
        local_models(specs, 3, None, Limits())
    assert not list(tmp_path.glob("downloads/**/*.safetensors"))
