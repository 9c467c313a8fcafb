"""What a deploy publishes about the user's harness. The api knows nothing else of it."""

from pydantic import BaseModel

from outlast.loop.heartbeat import Heartbeat, Schedule
from outlast.loop.lasting import Consolidation, Episodes, Memory
from outlast.loop.limits import Limits
from outlast.loop.mandate import Mandate


class Kind(BaseModel):
    limits: Limits
    allow_system: bool
    allow_history: bool
    allow_run_override: bool
    has_input_factory: bool
    skills: list[str]
    window: int
    heartbeat: Heartbeat | None
    memory: Memory | None
    episodes: Episodes | None
    mandate: Mandate | None
    mesh: str | None
    parallel_children: int
    tenant: str | None
    route: str | None
    tools: list[str] | None  # None if some are only known at run time
    prompt_can_change: bool

    def is_for(self, tenant: str | None) -> bool:
        return self.tenant in (None, tenant)

    @property
    def stores_memory(self) -> bool:
        return bool(self.memory and self.memory.keep == "store")


class Manifest(BaseModel):
    kinds: dict[str, Kind]
    schedules: dict[str, Schedule]
    consolidation: Consolidation
    routes: list[str]
    scorers: dict[str, bool]  # whether each is a judge

    @property
    def meshes(self) -> dict[str, list[str]]:
        """The kinds in each."""
        names = sorted({kind.mesh for kind in self.kinds.values() if kind.mesh})
        return {mesh: [name for name, kind in self.kinds.items() if kind.mesh == mesh] for mesh in names}
