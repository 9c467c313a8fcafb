"""Start a job, and keep a fork of its child from doing what the child could not."""

from outlast.api.admission import kind_named
from outlast.api.hooks import ApiHooks
from outlast.api.starting import first_event
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.features.jobs import JobFacts
from outlast.features.mesh import MeshFacts, MeshOptions
from outlast.loop.hooks import Prepared
from outlast.loop.limits import Limits
from outlast.loop.manifest import Kind
from outlast.loop.state import LOOP
from outlast.loop.stored import facts_in


def new_job(type: str, name: str, tenant: str | None, task: Json, limits: Limits) -> NewRun:
    facts = JobFacts(job=type) | MeshFacts(mesh=kind_named(name).options(MeshOptions).mesh)
    return NewRun(LOOP, name, tenant, first_event(tenant, limits, facts), task, purpose=type)


class JobsApi(ApiHooks):
    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        return (
            None if JobFacts.of(facts_in(source.state)).effects is None else Prepared(narrowings=[{"read_only": True}])
        )
