"""A scripted engine, for faults and exact token sequences.

    with scripted_model("Hello there") as model:
        model.engine.reply = ["<think>", "Hm", "</think>", "Yes"]   # Exact tokens, where they are in the vocabulary.
        model.engine.reply = lambda text: "B" if "second" in text else "A"
        model.engine.reply = None                                   # Noise, which depends on the whole history.
        model.engine.logits = lambda tokens: row                    # Or the logits themselves.
        model.engine.fault = lambda call: call.kind == "copy" and GenerationError("the KV cache is full")
        with model.engine.held(): ...                               # No evaluation returns meanwhile.

A reply goes on from the longest end of the text so far that begins it, and is followed by an end token.
So a prompt should not end with the reply's own first characters.
With `sees=True` a picture reads as "<picture WIDTHxHEIGHT>", and `adapters` are names, each with noise of its own.
"""

import re
import threading
import time
import zlib
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from trimtab.core.models import ModelInfo, Runtime
from trimtab.local.engines.costs import ON_CPU
from trimtab.local.engines.vision import PLACEHOLDER, PreparedPicture, Tile
from trimtab.local.model import Model
from trimtab.text.tokenizer import Tokenizer

CONTROLS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")  # Ids 256 to 258. Ids 0 to 255 are the bytes.
INFILL_CONTROLS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
WORDS = ("Hello", " there", " world", " the", "ing", "\n\n", "    ", '{"', '":', "é", "<think>", "</think>")
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING_CHATML = CHATML + "{# The model may open with <think> and close with </think>. #}"
CERTAIN = 40.0  # The scripted token's logit. The others are in [0, 1).


def small_tokenizer(words=WORDS, controls=CONTROLS, bos=None):
    """Bytes, then control tokens, then words. Encoding takes the longest match. `bos` is a control token's name."""
    pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in (*controls, *words)]
    ids = {piece: token for token, piece in enumerate(pieces)}

    def pattern(texts):
        longest_first = sorted((text.encode() for text in texts), key=len, reverse=True)
        return re.compile(b"|".join([*map(re.escape, longest_first), b"."]), re.DOTALL)

    patterns = {False: pattern(words), True: pattern([*controls, *words])}
    return Tokenizer(
        pieces,
        lambda text, parse_special: [ids[piece] for piece in patterns[parse_special].findall(text.encode())],
        end_tokens=[ids[name] for name in (b"<|endoftext|>", b"<|im_end|>") if name in ids],
        special=range(256, 256 + len(controls)),
        bos=bos and ids[bos.encode()],
    )


class Call(NamedTuple):
    kind: str  # "decode" for lone tokens with any drafts, "prefill" for any other pass, "truncate" or "copy".
    slots: tuple[int, ...]
    tokens: tuple[int, ...] = ()


class ScriptedVision:
    """A picture's embeddings are the tokens of its description."""

    def __init__(self):
        self.setup = {"projector": "scripted"}

    def prepare(self, picture, caller):
        described = list("<picture {}x{}>".format(*picture.pixels().size).encode())
        tile = Tile(range(len(described)), len(described), whole=False)
        return PreparedPicture(picture.digest, [PLACEHOLDER] * len(described), [tile], source=described)

    def encode(self, pictures, seconds):
        if pictures:
            pictures[0].embeddings.set_result(pictures[0].source)


class ScriptedEngine:
    """Like the edited llama.cpp, its noise depends on the tokens alone, and its logits last until the next call.

    With another `repeatability`, its noise also depends on the shape of the pass in which each token was evaluated.
    `close` fails if it was ever driven against the protocol.
    """

    name = "scripted"

    def __init__(self, reply="Hello there", *, slots=4, context=1024, chunk=32, tokenizer=None, **info):
        self.runtime = Runtime(self.name, repeatability=info.pop("repeatability", "batch-invariant"), rewinds=True)
        self.costs = info.pop("costs", ON_CPU)
        self.reply, self.logits, self.fault, self.delay = reply, None, None, 0.0
        self.slots, self.context, self.chunk = slots, context, chunk
        self.sequences = info.pop("sequences", slots)
        self.cells = info.pop("cells", self.sequences * context)
        self.vision = ScriptedVision() if info.pop("sees", False) else None
        self.adapters = {name: f"digest of {name}" for name in info.pop("adapters", ())}
        self.tokenizer = tokenizer or small_tokenizer()
        self.info = ModelInfo(**{"architecture": "scripted", "chat_template": CHATML, **info})
        self.calls, self.closed, self.can_truncate = [], False, True
        self.cache = [[] for _ in range(self.sequences)]  # For each slot: each token, and the shape of its pass.
        self.waiting = threading.Event()  # Set while a call is being held.
        self._open, self._violations, self._lent = threading.Event(), [], np.zeros(0)
        self._open.set()

    @contextmanager
    def held(self):
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()

    def break_reply(self, error):
        """Fail every reply after its first token."""
        first = self.tokenizer.encode(self.reply)[0]
        self.fault = lambda call: first in call.tokens and error

    def evaluated(self, kind="prefill"):
        """How many tokens have gone through calls of one kind."""
        return sum(len(call.tokens) for call in self.calls if call.kind == kind)

    def text_in(self, slot=0):
        return self.tokenizer.decode(token for token, _ in self.cache[slot])

    def passes(self, runs):
        return [[run for run in runs if run.kind == kind] for kind in dict.fromkeys(run.kind for run in runs)]

    def evaluate(self, runs):
        self._require(len({run.kind for run in runs}) == 1, f"the kinds of {runs}")
        runs = [run._replace(tokens=_embedded(run)) if run.tile else run for run in runs]
        slots, tokens = tuple(run.slot for run in runs), tuple(token for run in runs for token in run.tokens)
        self._require(0 < len(set(slots)) == len(slots) <= self.slots, f"a pass of {runs}")
        self._require(all(0 < run.outputs <= len(run.tokens) <= self.chunk for run in runs), f"the sizes of {runs}")
        decodes = all(run.outputs == len(run.tokens) and (run.start or run.outputs == 1) for run in runs)
        self._enter(Call("decode" if decodes else "prefill", slots, tokens))
        if self.delay:  # For each token of a draft too, so that drafts make a slow reply no faster.
            time.sleep(self.delay * max(run.outputs for run in runs))
        histories = []
        shape = False if self.runtime.repeatability == "batch-invariant" else (len(runs), len(tokens))
        for slot, start, given, outputs, _, adapter in runs:
            self._append(slot, start, given, (shape, adapter) if adapter else shape)
            histories += [self.cache[slot][: start + len(given) - back] for back in reversed(range(outputs))]
        if self.cells < self.sequences * self.context:
            self._require(self.cells_held(range(self.sequences)) <= self.cells, "the pool overflows")
        return np.split(self._lend(histories), np.cumsum([run.outputs for run in runs])[:-1])

    def truncate(self, slot, length):
        self._require(length <= len(self.cache[slot]), f"slot {slot} truncated to {length}, past its end")
        self._enter(Call("truncate", (slot,)))
        del self.cache[slot][length if self.can_truncate or length == len(self.cache[slot]) else 0 :]
        return len(self.cache[slot])

    def copy(self, source, target):
        self._require(source != target, "a slot copied onto itself")
        self._enter(Call("copy", (source, target)))
        self.cache[target] = list(self.cache[source])

    def cells_held(self, slots):
        """A copy shares its source's very tuples."""
        return len({id(cell) for slot in slots for cell in self.cache[slot]})

    def close(self):
        self.closed = True
        assert not self._violations, self._violations

    def _require(self, lawful, violation):
        if not lawful:
            self._violations.append(violation)
            raise AssertionError(violation)

    def _enter(self, call):
        self._require(not self.closed, "a call after close")
        self.calls.append(call)
        self._lent.fill(np.nan)
        if call.tokens and not self._open.is_set():
            self.waiting.set()
            self._open.wait()
            self.waiting.clear()
        if self.fault and (error := self.fault(call)):
            raise error

    def _append(self, slot, start, tokens, shape):
        self._require(start == len(self.cache[slot]), f"slot {slot} holds {len(self.cache[slot])} tokens, not {start}")
        self._require(start + len(tokens) <= self.context, f"slot {slot} overflows")
        self._require(all(type(token) is int and 0 <= token < len(self.tokenizer) for token in tokens), f"ids {tokens}")
        self.cache[slot] += [(token, shape) for token in tokens]

    def _lend(self, histories):
        self._lent = np.array([self._row(history) for history in histories], np.float32)
        return self._lent

    def _row(self, history):
        tokens = [token for token, _ in history]
        if self.logits:
            return self.logits(tokens)
        if self.reply is None:
            row = 4 * self._noise(history)
            row[[*range(32), *range(127, 256), *self.tokenizer.special]] -= CERTAIN  # Readable, and without an end.
        else:
            row = self._noise(tokens[-1:])
            row[self._next(b"".join(self.tokenizer.pieces[token] for token in tokens))] = CERTAIN
        return row

    def _noise(self, key):
        return np.random.default_rng(zlib.crc32(repr(key).encode())).random(len(self.tokenizer))

    def _next(self, text):
        reply = self.reply(text.decode(errors="replace")) if callable(self.reply) else self.reply
        script = []
        for part in [reply] if isinstance(reply, str) else reply:
            script += [part] if isinstance(part, int) else self.tokenizer.encode(part, parse_special=True)
        whole = b"".join(self.tokenizer.pieces[token] for token in script)
        done = next(length for length in range(len(whole), -1, -1) if text.endswith(whole[:length]))
        for token in script:
            piece = self.tokenizer.pieces[token]
            if done < len(piece):
                return piece[done] if done else token
            done -= len(piece)
        return self.tokenizer.end_tokens[-1]


def _embedded(run):
    return run.tile.picture.embeddings.result(timeout=0)[run.start - run.tile.start :][: len(run.tokens)]


def scripted_model(reply="Hello there", *, name="scripted", infill=False, **options):
    """A real `Model` over a `ScriptedEngine`; each takes its own options. `infill` adds Qwen-Coder's markers."""
    if infill:
        options["tokenizer"] = small_tokenizer(controls=CONTROLS + INFILL_CONTROLS)
    for_model = {
        key: options.pop(key)
        for key in (
            "preset",
            "infill_template",
            "reasoning_markers",
            "strict",
            "draft",
            "engine_thread",
            "keeps_snapshots",
        )
        if key in options
    }
    return Model(ScriptedEngine(reply, **options), name, **for_model)
