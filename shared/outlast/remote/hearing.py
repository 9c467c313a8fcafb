"""Which of a browser's messages its thread has heard. One that began a run is in its tags, and a steer in its id."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice

from outlast import wire
from outlast.bridge.importing import export_prompt
from outlast.client.asynchronous import AsyncClient
from outlast.remote.arguments import Arguments, Said

_MESSAGE, _CONTENT = "remote.message", "remote.content"  # tags
_LOOK_BACK = 32  # messages, for the one that began the run that another has steered


@dataclass(frozen=True)
class Heard:
    run_id: str
    input_id: str | None = None  # if it was a steer


@dataclass
class Hearing:
    client: AsyncClient
    asked: Arguments
    conversation_id: str | None
    runs_tagged: Callable[..., Awaitable[list[wire.RunSummary]]]
    steers: list[Heard] = field(default_factory=list)  # of the runs that it may have steered, oldest first

    @cached_property
    def tags(self) -> dict[str, str]:
        """Of the latest message. They are stored in the clear, which the conversation's id is not."""
        said = self.asked.said[-1]
        return {_MESSAGE: self._digest(said.id), _CONTENT: self._mark(said)} if said.id else {}

    @property
    def input_id(self) -> str | None:
        """A message with no id is known again only by the decisions that it comes with."""
        if tags := self.tags:
            return f"{tags[_CONTENT]}.{tags[_MESSAGE]}"
        answered = sorted({*self.asked.decisions, *self.asked.results})
        return self._digest(answered, self.asked.said[-1].content) if answered else None

    async def places(self, last: wire.RunSummary | None) -> list[Heard]:
        """Where the latest message was heard, in any wording, oldest first."""
        if not (last and self.tags):
            return []
        self.steers = [
            Heard(run_id, (event.model_extra or {})["id"])
            for run_id in dict.fromkeys([*await self._runs_before(), last.run_id])
            async for event in self.client.events(run_id)
            if event.type == "steered"
        ]
        id = self.tags[_MESSAGE]
        began = [Heard(run.run_id) for run in await self.runs_tagged(**{_MESSAGE: id})]
        return [steer for steer in self.steers if str(steer.input_id).endswith(id)] + began[::-1]

    async def unheard(self) -> list[Said]:
        """A browser sends again each message that has no answer, whether or not it had reached us."""
        said, steered = self.asked.said, {str(steer.input_id).partition(".")[0] for steer in self.steers}
        for at in range(len(said) - 1 if self.tags else 0, 0, -1):
            if (mark := self._mark(said[at - 1])) in steered or await self.runs_tagged(**{_CONTENT: mark}):
                return said[at:]
        return said

    async def _runs_before(self) -> list[str]:
        earlier = (
            Said(export_prompt(part.content), None, place)
            for place, part in reversed([*enumerate(self.asked.prompts_before)])
            if part.content
        )
        for said in islice(chain(self.asked.said[-2::-1], earlier), _LOOK_BACK):
            if runs := await self.runs_tagged(**{_CONTENT: self._mark(said)}):
                return [run.run_id for run in runs[::-1]]
        return []

    def _mark(self, said: Said) -> str:
        return self._digest(said.place, said.content)

    def _digest(self, *values: object) -> str:
        return digest(self.asked.user_id, self.conversation_id, *values)


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:40]
