"""The same workload on the systems that Outlast is measured beside. Each imports its own libraries."""

import asyncio
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import psycopg
from psycopg.conninfo import conninfo_to_dict

from benchmarks import workload
from benchmarks.workload import NO_LIMITS, make_agent

LAST = "resumable"


class Floor:
    """Two bare inserts a turn, each its own commit."""

    def __init__(self, url):
        self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)

    def set_up(self):
        self.connection.execute("CREATE TABLE steps (run text, n int, body bytea, PRIMARY KEY (run, n))")

    def run(self, turns, runs=1):
        run = secrets.token_hex(16)
        for n in range(2 * turns):
            self.connection.execute("INSERT INTO steps VALUES (%s, %s, %s)", (run, n, secrets.token_bytes(512)))
        return ["done"]


class Plain:
    def __init__(self, url):
        self.agent, self.loop = make_agent(), asyncio.Runner()

    def set_up(self):
        pass

    async def one(self, turns):
        return (await self.agent.run(str(turns), usage_limits=NO_LIMITS)).output

    def run(self, turns, runs=1):
        async def together():
            return await asyncio.gather(*(self.one(turns) for _ in range(runs)))

        return self.loop.run(together())


class Dbos(Plain):
    def __init__(self, url):
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        where = conninfo_to_dict(url)
        url = f"postgresql://postgres@/{where['dbname']}?host={where['host']}"
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "application_version": "1"})
        self.agent = make_agent(DBOS.step()(workload.fetch), capabilities=[DBOSDurability()])
        self.dbos, self.loop, plain = DBOS, asyncio.Runner(), super().one

        @DBOS.workflow()
        async def one(turns):
            return await plain(turns)

        double = DBOS.step()(workload.double)

        @DBOS.workflow()
        async def many_steps(count):
            for number in range(count):
                await double(number)
            return "done"

        self.one, self.steps = one, lambda count: [self.loop.run(many_steps(count))]

    def set_up(self):
        self.dbos.launch()

    def resume(self):
        self.dbos.launch()
        [workflow] = self.dbos.list_workflows()
        return self.dbos.retrieve_workflow(workflow.workflow_id).get_result(polling_interval_sec=0.01)


class LangGraph:
    delta = False

    def __init__(self, url):
        from langchain_core.messages import AIMessage
        from langgraph.channels.delta import DeltaChannel
        from langgraph.checkpoint.postgres import PostgresSaver
        from langgraph.graph import START, StateGraph, add_messages
        from langgraph.prebuilt import ToolNode, tools_condition
        from psycopg.rows import dict_row
        from psycopg_pool import ConnectionPool

        def extend(messages, writes):
            return add_messages(messages, [message for write in writes for message in write])

        def model(state):
            messages = state["messages"]
            turn, usage = len(messages) // 2, {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
            more = workload.wants_tool(messages[0].content, messages)
            calls = [{"name": "fetch", "args": {"n": turn}, "id": f"call_{turn}"}] if more else []
            return {"messages": [AIMessage("" if more else "done", tool_calls=calls, usage_metadata=usage)]}

        def fetch(n: int) -> str:
            """Fetch."""
            return secrets.token_hex(512)

        channel = Annotated[list, DeltaChannel(extend) if self.delta else add_messages]
        graph = StateGraph(TypedDict("State", {"messages": channel}))
        graph.add_node("model", model).add_node("tools", ToolNode([fetch]))
        graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        self.pool = ConnectionPool(url, kwargs={"autocommit": True, "row_factory": dict_row}, open=False)
        self.saver = PostgresSaver(self.pool)
        self.graph = graph.compile(checkpointer=self.saver)

    def set_up(self):
        self.pool.open()
        self.saver.setup()

    def one(self, input, thread):
        config = {"configurable": {"thread_id": thread}, "recursion_limit": 100_000}
        return self.graph.invoke(input, config, durability="sync")["messages"][-1].content

    def run(self, turns, runs=1):
        def one(_):
            thread = LAST if os.environ.get("DIE") else secrets.token_hex(16)
            return self.one({"messages": [("user", str(turns))]}, thread)

        with ThreadPoolExecutor(runs) as threads:
            return list(threads.map(one, range(runs)))

    def resume(self):
        self.pool.open()
        return self.one(None, LAST)


class LangGraphDelta(LangGraph):
    delta = True
