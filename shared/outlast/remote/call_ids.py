"""The ids that a caller gets for tool calls. A model may use one twice, so an old approval would fit a later call."""

import re
from typing import NamedTuple


class CallId(NamedTuple):
    run_id: str
    turn: int  # the event that its round began with
    position: int

    def __str__(self) -> str:
        return f"{self.run_id}-{self.turn}-{self.position}"


def parse(text: str) -> CallId | None:
    found = re.fullmatch(r"(run_[0-9a-f]{1,64})-([1-9][0-9]{0,8})-([0-9]{1,9})", text)
    return CallId(found[1], int(found[2]), int(found[3])) if found else None
