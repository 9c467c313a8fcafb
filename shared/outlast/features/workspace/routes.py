"""Read a run's workspace."""

from base64 import b64encode
from typing import Annotated
from zipfile import ZipFile

from aws_lambda_powertools.event_handler.openapi.params import Query
from pydantic import BaseModel, Field

from outlast.api.hooks import ApiHooks
from outlast.api.paging import Limit, Position
from outlast.api.problems import Problem, Reply, reply
from outlast.api.resolver import app, request
from outlast.engine.codec import CorruptHistory
from outlast.engine.rows import Run
from outlast.engine.workflow import Json
from outlast.features.workspace import WorkspaceFacts
from outlast.features.workspace.snapshots import archive_of
from outlast.loop.stored import facts_in
from outlast.wire.agents import File, FileContent, FilePage

MAX_FILE_BYTES = 4 * 1024 * 1024  # as base64, it fits Lambda's reply


@app.endpoint("GET /v1/runs/<run_id>/files", "reader", FilePage)
def list_files(run_id: str, cursor: Position = 0, limit: Limit = 500) -> Reply:
    """List the files in a run's workspace"""
    found = archive.infolist()[cursor:] if (archive := _archive(run_id)) else []
    page = [File(path=file.filename, size=file.file_size) for file in found[:limit]]
    return reply(FilePage(files=page, next_cursor=str(cursor + limit) if found[limit:] else None))


@app.endpoint("GET /v1/runs/<run_id>/file", "reader", FileContent)
def read_file(run_id: str, path: Annotated[str, Query(max_length=4096)]) -> Reply:
    """Read a file in a run's workspace"""
    if not ((archive := _archive(run_id)) and path in archive.namelist()):
        raise Problem(404, "file_not_found", "The run's workspace has no such file.")
    if (size := archive.getinfo(path).file_size) > MAX_FILE_BYTES:
        raise Problem(413, "file_too_large", f"The file is {size:,} bytes; a reply holds {MAX_FILE_BYTES:,}.")
    return reply(FileContent(path=path, size=size, base64=b64encode(archive.read(path)).decode()))


def _archive(run_id: str) -> ZipFile | None:
    snapshot = WorkspaceFacts.of(facts_in(request.run(run_id).state)).workspace
    try:
        return archive_of(request.engine.codec, snapshot) if snapshot else None
    except CorruptHistory:
        raise Problem(410, "snapshot_gone", "This run's files have since been changed, reset or damaged.") from None


class _Start(BaseModel):
    workspace: bool | None = Field(None, description="Give it one although the agent has none.")


class WorkspaceApi(ApiHooks):
    fields = _Start

    def summary(self, run: Run) -> Json:
        return {"workspace": WorkspaceFacts.of(facts_in(run.state)).workspace}
