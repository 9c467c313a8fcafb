"""The real `@ag-ui/client` and `ai` packages under Node, against the example's server and `outlast dev`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.ministack import TOOLS
from tests.local.project import PATIENCE, Project

HERE = Path(__file__).parent


@pytest.mark.slow
def test_both_clients_stream_and_approve_through_killed_workers_and_keep_users_apart(tmp_path):
    project = Project(tmp_path)
    shutil.copy(HERE / "dying_app.py", tmp_path / "app.py")
    for file in (HERE / "browsers.mjs", HERE.parents[1] / "examples/web_chat.py"):
        shutil.copy(file, tmp_path)
    (tmp_path / "node_modules").symlink_to(TOOLS / "node_modules")
    with project.dev() as dev, socket.create_server(("127.0.0.1", 0)) as listener:
        key = dev.client.create_key("approver", name="web").key
        serve = [sys.executable, "-m", "uvicorn", "web_chat:app", "--log-level=warning", f"--fd={listener.fileno()}"]
        environment = os.environ | {"OUTLAST_URL": dev.url, "OUTLAST_API_KEY": key}
        with subprocess.Popen(serve, cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]) as server:
            try:
                node = [
                    Path(sys.executable).with_name("node"),
                    "browsers.mjs",
                    f"http://127.0.0.1:{listener.getsockname()[1]}",
                ]
                printed = subprocess.check_output(node, cwd=tmp_path, timeout=2 * PATIENCE)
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
    assert json.loads(printed) == {"ag-ui": expected, "ai": expected}
    assert [(e.key_name, e.on_behalf_of) for e in events if e.type == "wait_answered"] == [("web", "ann")] * 2
