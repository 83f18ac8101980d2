"""Each kind of upstream: how to find its model, start a stream, and read it."""

from trimtab.backends.gateway.upstreams.llamacpp import LlamaCpp
from trimtab.backends.gateway.upstreams.ollama import Ollama
from trimtab.backends.gateway.upstreams.openai import VLLM, OpenAI, SGLang
from trimtab.backends.gateway.upstreams.tgi import TGI
from trimtab.backends.gateway.upstreams.upstream import Upstream

_KINDS: tuple[type[Upstream], ...] = (VLLM, SGLang, TGI, LlamaCpp, Ollama, OpenAI)
UPSTREAMS = {kind.dialect: kind for kind in _KINDS}
