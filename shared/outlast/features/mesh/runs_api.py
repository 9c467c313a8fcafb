"""What the mesh adds to starting a run, and to reading one."""

from pydantic import BaseModel, Field, ValidationError

from outlast.api.hooks import ApiHooks
from outlast.api.problems import Problem, invalid
from outlast.api.resolver import request
from outlast.engine import history
from outlast.engine.rows import Run
from outlast.engine.runs import NewRun
from outlast.engine.workflow import Json
from outlast.features.mesh import MeshFacts, MeshOptions, MeshTask
from outlast.features.mesh.flow import steps_used
from outlast.features.mesh.options import Mandate, ParallelChildren
from outlast.loop.hooks import Prepared
from outlast.loop.manifest import Kind
from outlast.loop.stored import facts_in


class _Start(BaseModel):
    mandate: Json | None = Field(None, description="Narrows the agent's own.")
    parallel_children: ParallelChildren | None = None


class MeshApi(ApiHooks):
    fields = _Start
    shown = {"delegation_requested": ["input"]}

    def fork(self, source: Run, kind: Kind) -> Prepared | None:
        """It has the mandate that its source began with, and not what that had left."""
        if not MeshFacts.of(facts_in(source.state)).mandate:
            return None
        events = history.read(request.engine, source.id, 0, source.sequence)
        return Prepared(
            task=MeshTask(mandate=next(filter(None, (MeshFacts.of(facts_in(e.data)).mandate for e in events))))
        )

    def check(self, kind: Kind, task: Json) -> None:
        most = kind.options(MeshOptions).parallel_children
        if (MeshTask.of(task).parallel_children or 0) > max(1, most):
            raise Problem(422, "widens_profile", f"`parallel_children` is {most} for this kind of agent.")

    def start(self, body: _Start, kind: Kind, new: NewRun) -> NewRun:
        if body.mandate is not None:
            _check_mandate(body.mandate, new.kind, kind)
            new.payload |= MeshTask(mandate=Mandate.model_validate(body.mandate).stored())
        return new

    def summary(self, run: Run) -> Json:
        return {"steps_used": steps_used(run.state or {}), "mesh": MeshFacts.of(facts_in(run.state)).mesh}

    def details(self, run: Run) -> Json:
        records = MeshFacts.of(facts_in(run.state)).delegations
        return {"delegations": [r | {"run_id": f"{run.id}:{r['child']}"} if "child" in r else r for r in records]}


def _check_mandate(sent: Json, name: str, kind: Kind) -> None:
    try:
        mandate = Mandate.model_validate(sent).received_by(name, kind.options(MeshOptions).mandate)
    except ValidationError as error:
        raise Problem(422, "invalid_mandate", f"The mandate is not valid. {invalid(error.errors()).detail}") from None
    if name in mandate.chain[:-1]:
        raise Problem(422, "cycle", f"The agent {name!r} is already in the mandate's chain.")
    if mandate.is_too_deep:
        raise Problem(422, "depth_exceeded", f"The mandate's chain is deeper than {mandate.max_depth}.")
