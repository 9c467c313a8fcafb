"""What a later minor of Pydantic AI might do. Each function changes the installed one, with the `setattr` given."""

import os
from functools import wraps
from pathlib import Path
from uuid import uuid4

from pydantic_ai import ModelRequestNode, capabilities


def _tagging_requests(setattr, tag):
    run = ModelRequestNode.run

    @wraps(run)  # the graph is built from its annotations
    async def tagged(self, ctx):
        self.request.metadata = {"tag": tag(ctx.state)}
        return await run(self, ctx)

    setattr(ModelRequestNode, "run", tagged)


def makes_up_an_id(setattr):
    _tagging_requests(setattr, lambda state: uuid4().hex)


def keeps_new_state(setattr):
    def count(state):
        state.asked = getattr(state, "asked", 0) + 1
        return state.asked

    _tagging_requests(setattr, count)


def drops_a_name(setattr):
    del capabilities.BatchModelRequests


def claim_version(folder, package="pydantic-ai-slim", version="2.99.0"):
    """With `folder` first on the path, that is the version that seems to be installed."""
    info = folder / f"{package.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
    return folder


def environment_with(change, folder):
    """For a new process, whose Pydantic AI is 2.99 and has the change."""
    claim_version(folder)
    (folder / "sitecustomize.py").write_text(f"import {__name__} as later\nlater.{change.__name__}(setattr)\n")
    return {"PYTHONPATH": os.pathsep.join(map(str, [folder, Path(__file__).parents[2]]))}
