"""A pydantic-ai agent that triages customers' messages about their orders. It knows nothing of promptvet."""

import os
from typing import Literal

from orders import lookup_order
from pydantic import BaseModel, Field
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

INSTRUCTIONS = "You triage messages for an online shop."


class Triage(BaseModel):
    team: Literal["billing", "shipping", "returns"]
    urgent: bool = Field(description="Whether it is urgent.")


provider = OpenAIProvider(
    base_url=os.getenv("OPENAI_BASE_URL", "http://localhost:11434/v1"),
    api_key=os.getenv("OPENAI_API_KEY", "none"),
)
agent = Agent(
    OpenAIChatModel("qwen2.5:14b", provider=provider),
    instructions=INSTRUCTIONS,
    tools=[lookup_order],
    output_type=Triage,
)
