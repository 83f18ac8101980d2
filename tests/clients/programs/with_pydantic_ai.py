import asyncio
import os

from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

URL = os.environ["SERVER"]


class City(BaseModel):
    name: str
    tags: set[str]


async def check(model):
    asked = []

    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "-5"

    agent = Agent(model, instructions="Be brief.", tools=[weather])
    first = await agent.run("Weather?")
    assert (first.output, asked) == ("It is cold.", ["Oslo"])
    async with agent.run_stream("Again?", message_history=first.all_messages()) as second:
        assert await second.get_output() == "You asked before."
    thought = await agent.run("Think.")
    assert (await agent.run("Hi", message_history=thought.all_messages())).output == "Hello there"
    for output_type in [City] if isinstance(model, AnthropicModel) else [City, NativeOutput(City)]:
        assert (await Agent(model, output_type=output_type).run("Describe.")).output == City(name="Oslo", tags={"cold"})
    print(type(model).__name__)


async def main():
    openai = OpenAIProvider(base_url=f"{URL}/v1", api_key="unused")
    await check(OpenAIChatModel("local", provider=openai))
    await check(OpenAIResponsesModel("local", provider=openai))
    await check(AnthropicModel("local", provider=AnthropicProvider(base_url=URL, api_key="unused")))


asyncio.run(main())
