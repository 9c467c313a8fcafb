"""An agent gets a task wrong. A refine run proposes a fix, tries it, and waits for an operator. A rollback undoes it.

Both models are scripted, so `python examples/refine.py` needs no key, and shows the machinery and not a model's skill.
"""

import json
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

from outlast import Harness, temporary_deployment

ADVICE = "Look up the policy before you quote one."


def scripted_support(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        return ModelResponse([TextPart(str(last.content))])
    return ModelResponse(
        [ToolCallPart("return_policy") if ADVICE in (info.instructions or "") else TextPart("14 days.")]
    )


def scripted_refiner(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    if not isinstance(read := messages[-1].parts[-1], ToolReturnPart):
        return ModelResponse([ToolCallPart("read_evidence", {"path": "rollouts/source.md"})])
    guessed = "return_policy" not in str(read.content)
    return ModelResponse([TextPart(json.dumps({"guardrails": ADVICE} if guessed else {}))])


support = Agent(FunctionModel(scripted_support), name="support", instructions="Help with orders.")


@support.tool_plain(metadata={"effect": "read_only"})
def return_policy() -> str:
    return "30 days."


harness = Harness(models={"refiner": FunctionModel(scripted_refiner)}, refine={"proposer": "refiner"})
harness.add(support)


def play(client: Any) -> None:
    def ask(when: str) -> str:
        receipt = client.send("support/ann", "How long do I have to return it?")
        print(f"{when}: {client.wait_for_agent('support/ann').last_answer}")
        return str(receipt.run_id)

    print("The models here are scripted.")
    job = client.wait(client.refine("support", [ask("At first")]).run_id)
    [proposal] = job.approvals
    print(f"The refine run waits for an operator: {proposal.arguments}")
    ask("Meanwhile")

    client.approve(proposal.run_id, proposal.signal)
    for stage in (report := client.wait(job.run_id).output)["stages"]:
        print(f"  {stage['role']}: {stage['status']}{', and probed live' * stage.get('probed', False)}")
    ask(f"With {report['version']} {report['status']}")

    client.rollback("support")
    ask("After the rollback")


if __name__ == "__main__":
    with temporary_deployment(harness) as deployment:
        play(deployment.client)
