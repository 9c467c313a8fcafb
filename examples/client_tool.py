"""A tool that runs on the caller's machine. The model is scripted.

outlast dev client_tool:harness   # from this folder; export what it prints, then:
python client_tool.py
"""

import platform

from pydantic_ai import Agent, ExternalToolset, ToolDefinition
from pydantic_ai.models.test import TestModel

from outlast import Client, Harness

tools = ExternalToolset([ToolDefinition(name="operating_system", description="What the user's machine runs.")])
harness = Harness()
harness.add(Agent(TestModel(), name="helpdesk", toolsets=[tools]))


def main(client: Client) -> None:
    run = client.wait(client.start("helpdesk", "Which installer do I need?").run_id)
    while run.deferred:
        for call in run.deferred:
            client.answer(call.run_id, call.signal, platform.system())
        run = client.wait(run.run_id)
    print(run.output)


if __name__ == "__main__":
    main(Client())
