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

    @property
    def stores_memory(self) -> bool:
        return bool(self.memory and self.memory.keep == "store")


class Manifest(BaseModel):
    kinds: dict[str, Kind]
    schedules: dict[str, Schedule]
    consolidation: Consolidation

    @property
    def meshes(self) -> dict[str, list[str]]:
        """The kinds in each."""
        names = sorted({kind.mesh for kind in self.kinds.values() if kind.mesh})
        return {mesh: [name for name, kind in self.kinds.items() if kind.mesh == mesh] for mesh in names}
