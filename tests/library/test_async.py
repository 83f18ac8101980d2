import asyncio
from contextlib import suppress

import pytest

from trimtab import GenerationError, RequestError, UnavailableError

LONG = {"max_tokens": 900}


@pytest.fixture
def endless(model):
    model.engine.reply = None
    model.engine.delay = 0.002
    return model


def has_stopped(model):
    """Whether the engine evaluates nothing beside a new request."""
    model.complete("x", max_tokens=2)
    model.engine.calls.clear()
    model.complete("y", max_tokens=3)
    return {len(call.slots) for call in model.engine.calls if call.tokens} == {1} and len(model.engine.calls) < 9


def test_each_call_gives_what_its_blocking_twin_does(model):
    model.engine.reply = None
    knobs = {"seed": 4, "max_tokens": 8}

    async def texts():
        calls = model.acomplete("a", **knobs), model.achat("a", **knobs), model.ainfill("a", "b", **knobs)
        results = [*await asyncio.gather(*calls), *await model.achat(["a", "b"], **knobs)]
        streamed = "".join([delta.text async for delta in model.astream_complete("a", **knobs)])
        return [result.text for result in results] + [streamed]

    completed = model.complete("a", **knobs)
    expected = [completed, model.chat("a", **knobs), model.infill("a", "b", **knobs), *model.chat(["a", "b"], **knobs)]
    assert asyncio.run(texts()) == [result.text for result in (*expected, completed)]


def test_the_loop_runs_while_the_engine_is_busy(model):
    async def main():
        with model.engine.held():
            task = asyncio.create_task(model.achat("Hi"))
            while not model.engine.waiting.is_set():
                await asyncio.sleep(0.001)
        return (await task).text

    assert asyncio.run(main()) == "Hello there"


async def one_call(model):
    await model.acomplete("a", **LONG)


async def a_list(model):
    await model.achat(["a", "b"], **LONG)


async def a_stream(model):
    async for _ in model.astream_chat("a", **LONG):
        pass


async def a_slow_reader(model):
    async for _ in model.astream_chat("a", **LONG):
        await asyncio.sleep(60)


@pytest.mark.parametrize("work", [one_call, a_list, a_stream, a_slow_reader])
def test_cancelling_stops_the_work(endless, work):
    async def main():
        task = asyncio.create_task(work(endless))
        while endless.engine.evaluated("decode") < 5:
            await asyncio.sleep(0.001)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        return has_stopped(endless)

    assert asyncio.run(main())


def test_leaving_a_block_stops_the_work(endless):
    async def main():
        async with endless.astream_complete("a", **LONG) as stream:
            await anext(stream)
        assert has_stopped(endless)
        with pytest.raises(GenerationError, match="closed"):
            await stream.result()

    asyncio.run(main())


def test_errors_arrive_where_the_call_is_awaited(endless):
    async def main():
        with pytest.raises(RequestError, match="top_p"):
            await endless.achat("a", top_p=2)
        stream = endless.astream_chat("a", **LONG)
        await anext(stream)
        endless.close()
        with pytest.raises(UnavailableError):
            async for _ in stream:
                pass

    asyncio.run(main())
