"""The real `@ag-ui/client` and `ai` packages under Node, against the example's server and `outlast dev`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from threading import Thread

import pytest
import uvicorn
from fastapi import FastAPI, Request
from pydantic_ai.ui.ag_ui import AGUIAdapter
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from tests.deploy.ministack import TOOLS
from tests.local.project import PATIENCE, Project
from tests.loop.test_threads import said
from tests.scripted import call

HERE = Path(__file__).parent


def screens(script, listener, folder):
    for name in (script, "clients.mjs"):
        shutil.copy(HERE / name, folder)
    (folder / "node_modules").symlink_to(TOOLS / "node_modules")
    node = [Path(sys.executable).with_name("node"), script, f"http://127.0.0.1:{listener.getsockname()[1]}"]
    return json.loads(subprocess.check_output(node, cwd=folder, timeout=2 * PATIENCE))


@pytest.mark.slow
def test_both_clients_stream_and_approve_through_killed_workers_and_keep_users_apart(tmp_path):
    project = Project(tmp_path)
    shutil.copy(HERE / "dying_app.py", tmp_path / "app.py")
    shutil.copy(HERE.parents[1] / "examples/web_chat.py", tmp_path)
    with project.dev() as dev, socket.create_server(("127.0.0.1", 0)) as listener:
        key = dev.client.create_key("approver", name="web").key
        serve = [sys.executable, "-m", "uvicorn", "web_chat:app", "--log-level=warning", f"--fd={listener.fileno()}"]
        environment = os.environ | {"OUTLAST_URL": dev.url, "OUTLAST_API_KEY": key}
        with subprocess.Popen(serve, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                printed = screens("browsers.mjs", listener, tmp_path)
            finally:
                server.terminate()
        events = [event for run in dev.client.runs() for event in dev.client.events(run.run_id)]

    expected = {
        "sawStale": True,
        "deciding": "An answer names a call that this conversation never made.",
        "ann": [
            *("Refund my order.", "lookup", "A-1042 is lost.", "It was never delivered, so I will refund it."),
            *("refund", "Refunded $40 for A-1042.", "That is settled: Refunded $40 for A-1042."),
            *("Thanks.", "I can help with a refund."),
        ],
        "bob": ["What did I say?", "I can help with a refund."],
    }
    assert printed == {"ag-ui": expected, "ai": expected}
    assert [(e.key_name, e.on_behalf_of) for e in events if e.type == "wait_answered"] == [("web", "ann")] * 2


def chat_server(shop):
    app = FastAPI()

    @app.post("/ag-ui")
    async def ag_ui(request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=shop.remote, user_id="ann")

    @app.post("/ai")
    async def ai(request: Request):
        return await VercelAIAdapter.dispatch_request(request, agent=shop.remote, user_id="ann", sdk_version=7)

    @app.post("/staff")
    def staff():
        for approval in shop.client.approvals():
            shop.client.approve(approval.run_id, approval.signal)

    return uvicorn.Server(uvicorn.Config(app, log_level="warning"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Client-submitted history")
def test_each_call_has_one_card_whatever_it_waits_for(shop, tmp_path):
    one, other = call("refund", amount=1), call("refund", amount=2)
    calls = {"two": [one, other], "behind": [one, call("lookup"), other], "staff": [call("wire")], "changed": [one]}
    shop = shop(lambda messages: ["Wait.", *calls[said(messages)[0]]])
    shop.local.tool_plain(name="wire")(lambda: "wired")
    server = chat_server(shop)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (serving := Thread(target=server.run, args=[[listener]])).start()
        try:
            printed = screens("cards.mjs", listener, tmp_path)
        finally:
            server.should_exit = True
            serving.join()

    first, second = ("refund", "refunded 1"), ("refund", "refunded 2")
    assert printed["ai"].pop("changed") == ["changed", "Wait.", "refund", "approval-requested", "never mind", "done"]
    assert printed["ag-ui"].pop("changed") == ["changed", "Wait.", "refund", "never mind", "done"]
    expected = {
        "two": ["two", "Wait.", *first, *second, "done"],
        "behind": ["behind", "Wait.", *first, *second, "lookup", "order A", "done"],
        "staff": ["staff", "Wait.", "wire", "wired", "done"],
    }
    assert printed == {"ag-ui": expected, "ai": expected}
