"""An agent that looks after one account, and lives through a week. Its model is scripted, so it needs no key.

Run it with `python examples/always_on.py`. The week is simulated, and a worker is lost every day.
"""

import re
from datetime import timedelta
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlast import Delivery, Harness, temporary_deployment


def scripted(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    last = messages[-1].parts[-1]
    said = str(last.content) if isinstance(last, UserPromptPart) else ""
    part: TextPart | ToolCallPart = TextPart("Noted.")
    if "HEARTBEAT_OK" in said:
        part = TextPart("HEARTBEAT_OK")
    elif said.startswith("Remember"):
        part = ToolCallPart("memory", {"action": "add", "content": said})
    elif said.startswith("Remind"):
        part = ToolCallPart("schedule_followup", {"prompt": said, "delay_minutes": 2 * 24 * 60})
    elif "follow-up" in said:
        part = TextPart("Your invoice is due today.")
    elif said.startswith("Where"):
        known = re.search(r"parcels go to ([\w ]+)", info.instructions or "")  # its memory is shown there
        part = TextPart(f"To {known[1]}." if known else "I do not know.")
    return ModelResponse([part])


def deliver(delivery: Delivery) -> None:
    print(f"  {delivery.agent}: {delivery.text}")


harness = Harness()
harness.add(
    Agent(FunctionModel(scripted), name="support"),
    window=4,  # so the first day has long left the conversation by the last
    memory=True,
    followups=True,
    heartbeat={"every": timedelta(hours=6)},
    deliver=deliver,
)

WEEK = {
    1: "Remember that parcels go to 12 Mill Lane.",
    2: "Remind me of the invoice in two days.",
    5: "Thanks.",
    7: "Where do my parcels go?",
}


def live_a_week(deployment: Any) -> None:
    for day in range(1, 8):
        print(f"Day {day}: {WEEK.get(day, '')}".rstrip(": "))
        deployment.crash_next("tool" if day <= 2 else "model")
        if day in WEEK:
            deployment.client.send("support/acct-42", WEEK[day])
        deployment.advance(timedelta(days=1))


if __name__ == "__main__":
    with temporary_deployment(harness) as deployment:
        live_a_week(deployment)
