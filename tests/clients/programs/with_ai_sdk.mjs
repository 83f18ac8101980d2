import assert from "node:assert/strict";

import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

globalThis.AI_SDK_LOG_WARNINGS = false;
const settings = { baseURL: `${process.env.SERVER}/v1`, apiKey: "unused" };
const user = (content) => ({ role: "user", content });

async function check(model) {
  const asked = [];
  const weather = tool({
    description: "The weather in a city.",
    inputSchema: z.object({ city: z.string(), units: z.record(z.string(), z.string()).optional() }),
    execute: ({ city }) => asked.push(city),
  });
  const agent = { model, system: "Be brief.", tools: { weather }, stopWhen: stepCountIs(3), maxRetries: 0 };

  const first = await generateText({ ...agent, prompt: "Weather?" });
  assert.deepEqual([first.text, asked], ["It is cold.", ["Oslo"]]);
  const second = streamText({ ...agent, messages: [user("Weather?"), ...first.response.messages, user("Again?")] });
  assert.equal(await second.text, "You asked before.");
  assert.equal(await streamText({ ...agent, prompt: "Weather?" }).text, "It is cold.");

  const thought = streamText({ ...agent, prompt: "Think." });
  const history = [user("Think."), ...(await thought.response).messages, user("Hi")];
  assert.equal((await generateText({ ...agent, messages: history })).text, "Hello there");

  const schema = z.object({ name: z.string(), tags: z.array(z.string()) });
  const providerOptions = { anthropic: { structuredOutputMode: "outputFormat" } };
  const typed = await generateText({ model, prompt: "Describe.", output: Output.object({ schema }), providerOptions });
  assert.deepEqual(typed.output, { name: "Oslo", tags: ["cold"] });
  console.log(model.provider);
}

await check(createOpenAI(settings)("local"));
await check(createOpenAI(settings).chat("local"));
await check(createAnthropic(settings)("local"));
