from fastmcp import Context, FastMCP
from pydantic_ai.mcp import MCPToolset

from outlast import Harness, send_mandate
from tests.agents.bot import Bot
from tests.mesh.team import ask, labelled, peers, results
from tests.scripted import call, run


def test_a_mandate_goes_out_in_mcp_meta_and_binds_the_run_that_it_is_posted_to(outlast_deploy):
    server, sent = FastMCP("remote"), []

    @server.tool
    def remote(context: Context) -> str:
        sent.append(dict(context.request_context.meta)["outlast/mandate"])
        return "ok"

    bot, harness = Bot(hello=[call("read_crm"), call("remote")], work=[ask("support")]), Harness()
    toolset = MCPToolset(server, process_tool_call=send_mandate)
    harness.add(labelled(bot.agent(toolsets=[toolset])), **peers("support", tools=["remote", "read_crm", "lookup"]))
    harness.add(labelled(bot.agent("helper")), **peers("support", "helper", tools=["lookup", "refund"]))
    deployment = outlast_deploy(harness)
    run(deployment)
    [mandate] = sent
    assert (mandate["chain"], mandate["max_delegations"]) == (["support", "remote"], 15)

    received = run(deployment, "work", "helper", mandate=mandate)
    assert (bot.tools, "private_data" in received.flow_labels) == ({"lookup", "delegate"}, True)
    assert results(deployment, received)[0]["verdict"] == "cycle"
    deployment.client.wait(deployment.client.fork(received.run_id, "again").run_id)
    assert bot.tools == {"lookup", "delegate"}
