"""`Sampler`: one sequence's knobs, history and noise."""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.constraints.grammar import Grammar, compile_grammar
from trimtab.errors import KnobError, SamplingError, TrimtabWarning
from trimtab.knobs import History, Knobs
from trimtab.knobs.knobs import fresh_seed
from trimtab.knobs.steps import CUSTOM_STEPS
from trimtab.sampling import native, noise
from trimtab.sampling.breakers import BreakerTracker
from trimtab.sampling.constraint import Constraint
from trimtab.sampling.edits import Edit
from trimtab.sampling.kernels import entries
from trimtab.sampling.kernels.layout import DRAW, FILTERED, LOAD, NOT_RUN
from trimtab.sampling.logprobs import Logprobs, logprobs_in, raw_logprobs
from trimtab.sampling.native import Logits, Workspace
from trimtab.sampling.program import program_for
from trimtab.sampling.tables import TokenTables
from trimtab.sampling.trace import Survivors, Trace, build_trace
from trimtab.text.tokenizer import Tokenizer


class Draw(NamedTuple):
    """A token, with what the `logprobs` and `trace` knobs ask to know of it."""

    token: int
    logprobs: Logprobs | None = None
    trace: Trace | None = None


class DrawSnapshot(NamedTuple):
    """All that one draw depended on but the knobs, so that it can be made again under others."""

    logits: NDArray[np.float32]  # The model's own.
    prompt: NDArray[np.int32]
    inherited: NDArray[np.int32]  # The output of earlier stages,
    output: NDArray[np.int32]  # and of this one.
    choice: int
    stage: str
    drift: NDArray[np.float64]  # How far mirostat's mu and adaptive-p's average have moved from where they began.
    edits: tuple[Edit, ...]


class Sampler:
    """Draws one sequence's tokens from logits. Use each sampler from one thread at a time.

    `tokenizer` is needed by the knobs that speak of text: constraints, `penalize_newline` and DRY's breakers.
    `end_tokens`, by default the tokenizer's, are what `min_output_tokens` holds back. `choice` selects
    independent noise under one seed. `output` is what an earlier stage has generated, which a constraint does
    not see. `grammar` is an already compiled constraint, in place of the knobs' own, and `tables` are those of these
    knobs, made beforehand. `remember` is given the `DrawSnapshot` of each trace, and returns a name for it.

    Stop strings, banned phrases, the length limit and `n` belong to the loop that calls `sample`.
    """

    def __init__(
        self,
        knobs: Knobs,
        vocab_size: int | None = None,
        prompt: Iterable[int] = (),
        *,
        tokenizer: Tokenizer | None = None,
        end_tokens: Iterable[int] | None = None,
        choice: int = 0,
        output: Iterable[int] = (),
        grammar: Grammar | None = None,
        tables: TokenTables | None = None,
        remember: Callable[[DrawSnapshot], str] | None = None,
    ) -> None:
        if not isinstance(knobs, Knobs):
            raise TypeError(f"knobs must be a Knobs, not {type(knobs).__name__}")
        self.knobs = knobs
        self.vocab_size = _checked_size(vocab_size, tokenizer)
        self.seed = fresh_seed() if knobs.seed is None else knobs.seed
        if end_tokens is None:
            end_tokens = tokenizer.end_tokens if tokenizer else ()
        ends = native.as_ids(end_tokens, self.vocab_size, "end_tokens").tolist()
        _check_needs(knobs, tokenizer, ends)
        if grammar is None and tokenizer is not None:
            grammar = compile_grammar(knobs, tokenizer)
            for warning in grammar.warnings if grammar else ():
                warnings.warn(warning, TrimtabWarning, stacklevel=2)

        self._tables = tables = tables or TokenTables(knobs, self.vocab_size, tokenizer)
        self._choice = choice
        self._remember = remember
        self._program = program_for(knobs, tokenizer, constrained=grammar is not None)

        key = noise.stream_key(self.seed, operator.index(choice), knobs.stage)
        self._state = state = native.SamplerState(
            knobs, self.vocab_size, key, native.as_ids(prompt, self.vocab_size, "prompt")
        )
        state.extend(native.as_ids(output, self.vocab_size, "output"))
        state.set_program(self._program.ops, self._program.deferred)
        state.set_tables(tables, () if knobs.ignore_eos else ends)
        self._inherited = state.length

        self._breakers = BreakerTracker(tables.breakers) if tables.breakers else None
        self._constraint = Constraint(grammar, tables, ends, ignore_eos=knobs.ignore_eos) if grammar else None
        if self._constraint:
            state.attach("grammar_bits", self._constraint.bits)
        self._step_count = len(self._program.names)
        self.is_plain = not (self._program.in_python or self._breakers or self._constraint)  # It needs no Python.

    def __copy__(self) -> Sampler:
        return copy.deepcopy(self)  # Two samplers that shared one history would overrun its memory.

    def fork(self) -> Sampler:
        """A cheaper copy, for drawing ahead. It shares what never changes, and remembers no snapshots."""
        shared = {id(part): part for part in (self.knobs, self._program, *self._tables.arrays)}
        return copy.deepcopy(self, shared | {id(self._remember): None})

    def sample(self, logits: Any) -> int:
        """Draw a token and record it. `logits` is left as it was."""
        row = native.as_row(logits, self.vocab_size)
        if self.is_plain:
            space = native.workspace(self.vocab_size)
            result = entries.run(self._state.address, space.address, row, 0, self._step_count, LOAD | DRAW)
            if result != NOT_RUN:
                return self._record(result)
        return self._record(self._run(row, self._step_count, DRAW)[0])

    def draw(self, logits: Any, *, edits: Sequence[Edit] = ()) -> Draw:
        """`sample`, with the log probabilities and trace that the knobs ask for. `edits` are for this draw alone."""
        knobs = self.knobs
        edits = list(filter(None, edits))
        rows = [native.as_row(logits, self.vocab_size)]
        for edit in edits:
            rows.append(edit.applied(rows[-1]))
        raw = rows[0]
        row = rows[-1]
        stages = [*(self._survivors(earlier, 0) for earlier in rows[:-1]), *self._stages(row)] if knobs.trace else None
        moment = self._remember_draw(raw, edits) if knobs.trace else ""
        if knobs.logprobs is not None and knobs.logprobs_mode == "processed":
            _, space, row = self._run(row, self._step_count, 0)
            token = self._record(entries.run(self._state.address, space.address, row, 0, 0, DRAW))
            logprobs: Logprobs | None = logprobs_in(space, token, knobs.logprobs)
        else:
            token = self.sample(row)
            logprobs = None if knobs.logprobs is None else raw_logprobs(raw, token, knobs.logprobs)
        if stages is None:
            return Draw(token, logprobs)
        names = [*(edit.name for edit in edits), *self.steps]
        return Draw(token, logprobs, replace(build_trace(names, stages, knobs.trace, [token]), moment=moment))

    def force(self, token: int, logits: Logits) -> Draw:
        """`accept`, with what the knobs ask to know. Where the steps left a choice, the trace ends with "forced"."""
        knobs = self.knobs
        logprobs = trace = None
        if knobs.logprobs is not None:
            certain = Logprobs(0.0, ((token, 0.0),)[: knobs.logprobs])
            logprobs = raw_logprobs(logits, token, knobs.logprobs) if knobs.logprobs_mode == "raw" else certain
        if knobs.trace:
            names = list(self.steps)
            stages = self._stages(logits)
            if not np.array_equal(stages[-1][0], [token]):
                names.append("forced")
                stages.append((np.array([token]), np.ones(1)))
            trace = replace(build_trace(names, stages, knobs.trace, [token]), moment=self._remember_draw(logits))
        self.accept(token)
        return Draw(token, logprobs, trace)

    def redraw(self, snapshot: DrawSnapshot) -> Draw:
        """Make another sampler's draw again. This one must be new, with its prompt, `inherited` and choice."""
        for token in snapshot.output.tolist():
            self.accept(token)
        self.feedback[:] += snapshot.drift
        return self.draw(snapshot.logits, edits=snapshot.edits)

    def probabilities(self, logits: Any) -> NDArray[np.float64]:
        """The distribution that the next draw would come from. Records nothing."""
        ids, shares = self._survivors(native.as_row(logits, self.vocab_size), self._step_count)
        probabilities = np.zeros(self.vocab_size)
        probabilities[ids] = shares
        return probabilities

    def trace(self, logits: Any, top: int = 20) -> Trace:
        """What each step would do to the `top` best candidates. Records nothing."""
        if top < 1:
            raise ValueError(f"top must be at least 1, not {top}")
        row = native.as_row(logits, self.vocab_size)
        return replace(build_trace(self.steps, self._stages(row), top, ()), moment=self._remember_draw(row))

    def accept(self, token: int) -> None:
        """Record a token that was not drawn, such as a forced one."""
        ids = native.as_ids([token], self.vocab_size, "token")
        if self._constraint:
            self._constraint.consume(int(token))
        self._state.extend(ids)

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens, as if they had never been drawn."""
        if not 0 <= operator.index(count) <= self._state.length - self._inherited:
            raise ValueError(f"cannot rewind {count} tokens of {self._state.length - self._inherited}")
        self._state.retract(count)
        if self._breakers:
            self._breakers.rewind(self._state.length)
        if self._constraint:
            self._constraint.rewind(count)

    def forced_tokens(self) -> list[int]:
        """Tokens that the constraint leaves no choice about. `accept` them, and skip their draws."""
        knobs = self.knobs
        if self._constraint is None or knobs.allowed_tokens or knobs.no_repeat_ngram_size or self._program.in_python:
            return []  # Other masks have a say, which only a draw asks for.
        forced = self._constraint.forced()
        return forced if self._tables.never_forced.isdisjoint(forced) else []

    @property
    def finished(self) -> bool:
        """Whether the constraint is complete, so that nothing but an end token can follow."""
        return self._constraint is not None and self._constraint.finished

    @property
    def is_constrained(self) -> bool:
        return self._constraint is not None

    @property
    def has_custom_steps(self) -> bool:
        return any(name in CUSTOM_STEPS for name in self.steps)

    @property
    def feedback(self) -> NDArray[np.float64]:
        """Mirostat's mu and adaptive-p's average, as a view to save and restore. For Trimtab's own use."""
        view: NDArray[np.float64] = self._state.arrays["feedback"][self._state.length]
        return view

    @property
    def tokens(self) -> list[int]:
        """The output so far."""
        tokens: list[int] = self._state.history()[self._state.prompt_length :].tolist()
        return tokens

    @property
    def steps(self) -> tuple[str, ...]:
        """The masks and steps that are on, in the order in which they run."""
        return self._program.names

    def _remember_draw(self, row: Logits, edits: Sequence[Edit] = ()) -> str:
        if self._remember is None:
            return ""
        state = self._state
        prompt, inherited, output = np.split(state.history().copy(), [state.prompt_length, self._inherited])
        drift = self.feedback - state.arrays["feedback"][0]
        return self._remember(
            DrawSnapshot(row.copy(), prompt, inherited, output, self._choice, self.knobs.stage, drift, tuple(edits))
        )

    def _prepare(self) -> int:
        """Bring up to date what Python keeps for the kernels. Returns the state's address."""
        state = self._state
        state.reserve(1)
        if self._breakers:
            state.fields["since_breaker"] = self._breakers.distance(state.history())
        if self._constraint:
            self._constraint.refresh()
            state.fields["min_output_tokens"] = (
                0 if self.finished else min(self.knobs.min_output_tokens, native.UNLIMITED)
            )
        return state.address

    def _record(self, result: int) -> int:
        """Follow a kernel that has drawn and pushed a token, or has failed."""
        if result < 0:
            raise native.failure(result)
        if self._constraint:
            self._constraint.consume(result)
        return result

    def _run(self, row: Logits, until: int, actions: int) -> tuple[int, Workspace, Logits]:
        """Run the steps before `until`. Returns the kernel's result, its workspace, and the logits last loaded."""
        address = self._prepare()
        first = 0
        for index in self._program.in_python:
            if index < until:
                space = self._run_compiled(address, row, first, index, 0)[1]
                row = self._run_in_python(index, *space.survivors(row))
                first = index + 1
        return *self._run_compiled(address, row, first, until, actions), row

    def _run_compiled(self, address: int, row: Logits, first: int, last: int, actions: int) -> tuple[int, Workspace]:
        space = native.workspace(self.vocab_size)
        result = entries.run(address, space.address, row, first, last, LOAD | actions)
        if result < FILTERED:
            raise native.failure(result)
        return result, space

    def _run_in_python(self, index: int, ids: NDArray[np.int64], gaps: NDArray[np.float64], top: float) -> Logits:
        logits = np.full(self.vocab_size, -np.inf, np.float32)
        logits[ids] = np.maximum(gaps + min(max(top, -1e6), 1e6), -1e38)  # A tiny temperature would overflow.
        history = self._state.history().copy()
        split = self._state.prompt_length
        history.flags.writeable = False
        try:
            returned = self._program.in_python[index](logits, History(history[:split], history[split:]))
            changed = native.as_row(logits if returned is None else returned, self.vocab_size)
        except Exception as error:
            raise SamplingError(f"the step {self.steps[index]} failed: {error!r}") from error
        result = np.full(self.vocab_size, -np.inf, np.float32)
        result[ids] = changed[ids]
        if not np.isfinite(result.max()):
            raise SamplingError(f"the step {self.steps[index]} left NaN, +infinity or no token at all")
        return result

    def _survivors(self, row: Logits, until: int) -> Survivors:
        _, space, row = self._run(row, until, 0)
        ids, gaps, _ = space.survivors(row)
        weights = np.exp(gaps)
        return ids, weights / weights.sum()

    def _stages(self, row: Logits) -> list[Survivors]:
        return [self._survivors(row, until) for until in range(self._step_count + 1)]


def _checked_size(vocab_size: int | None, tokenizer: Tokenizer | None) -> int:
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise TypeError("tokenizer must be a trimtab.Tokenizer; see Tokenizer.from_huggingface")
    if vocab_size is None:
        if tokenizer is None:
            raise TypeError("a Sampler needs vocab_size or a tokenizer")
        return len(tokenizer)
    if not 1 <= operator.index(vocab_size) < 2**31:
        raise ValueError(f"vocab_size must be at least 1 and fit 31 bits, not {vocab_size}")
    if tokenizer is not None and vocab_size != len(tokenizer):
        raise ValueError(f"the tokenizer has {len(tokenizer)} tokens, not {vocab_size}; build it with that vocab_size")
    return int(vocab_size)


def _check_needs(knobs: Knobs, tokenizer: Tokenizer | None, ends: Sequence[int]) -> None:
    faults = []
    if tokenizer is None and knobs.constraint:
        faults.append(knobs.fault(knobs.constraint, "needs the Sampler's tokenizer"))
    if tokenizer is None and not knobs.penalize_newline:
        rule = "needs the Sampler's tokenizer; or set it to true, and put the newline's id in protected_tokens"
        faults.append(knobs.fault("penalize_newline", rule))
    if knobs.min_output_tokens and not (ends or knobs.stop_token_ids):
        faults.append(knobs.fault("min_output_tokens", "needs the Sampler's end_tokens or tokenizer"))
    if faults:
        raise KnobError(faults)
