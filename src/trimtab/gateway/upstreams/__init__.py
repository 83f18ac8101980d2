"""Each kind of upstream: how to find its model, start a stream, and read it."""

from trimtab.gateway.upstreams.llamacpp import LlamaCpp
from trimtab.gateway.upstreams.ollama import Ollama
from trimtab.gateway.upstreams.openai import VLLM, OpenAI, SGLang
from trimtab.gateway.upstreams.tgi import TGI
from trimtab.gateway.upstreams.upstream import Upstream

_KINDS: tuple[type[Upstream], ...] = (VLLM, SGLang, TGI, LlamaCpp, Ollama, OpenAI)
UPSTREAMS = {kind.dialect: kind for kind in _KINDS}
