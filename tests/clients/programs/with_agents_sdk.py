import asyncio
import os

from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from pydantic import BaseModel

asked = []


class City(BaseModel):
    name: str
    tags: list[str]


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    asked.append(city)
    return "-5"


async def check(model):
    asked.clear()
    agent = Agent(name="Helper", instructions="Be brief.", model=model, tools=[weather])
    first = await Runner.run(agent, "Weather?")
    assert (first.final_output, asked) == ("It is cold.", ["Oslo"])
    second = Runner.run_streamed(agent, [*first.to_input_list(), {"role": "user", "content": "Again?"}])
    assert [event async for event in second.stream_events()]
    assert second.final_output == "You asked before."
    thought = await Runner.run(agent, "Think.")
    after = await Runner.run(agent, [*thought.to_input_list(), {"role": "user", "content": "Hi"}])
    assert after.final_output == "Hello there"
    typed = await Runner.run(Agent(name="Typed", model=model, output_type=City), "Describe.")
    assert typed.final_output == City(name="Oslo", tags=["cold"])
    print(type(model).__name__)
    return agent, first


async def main():
    client = AsyncOpenAI(base_url=f"{os.environ['SERVER']}/v1", api_key="unused")
    agent, first = await check(OpenAIResponsesModel("local", client))
    await check(OpenAIChatCompletionsModel("local", client))
    later = await Runner.run(agent, "Again?", previous_response_id=first.last_response_id)
    assert later.final_output == "You asked before."
    print("previous_response_id")


asyncio.run(main())
