"""A fork has what its source has carried."""

from outlast.api.hooks import ApiHooks
from outlast.api.resolver import request
from outlast.engine.rows import Run
from outlast.features.deps import DepsKept, DepsTask
from outlast.loop.hooks import Prepared
from outlast.loop.manifest import Kind


class DepsApi(ApiHooks):
    shown = {"deps_changed": ["fields", "reason"]}

    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        carried = DepsKept.of(request.services.transcripts.of(source).kept).carried
        return Prepared(task=DepsTask(carried=carried)) if carried else None
