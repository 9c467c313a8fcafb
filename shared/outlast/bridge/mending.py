"""Find what in old messages makes a provider refuse a request, and send this and later requests without it.

A refused request costs nothing, so mends are tried in turn, the mildest first. The response to the one that works
notes it in its metadata. So the conversation stays whole, and the note goes wherever it does.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, TypeAlias

from pydantic_ai.exceptions import ModelContextWindowExceededError, ModelHTTPError, ModelRequestRejectedError
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, ToolReturnPart, UserPromptPart

from outlast.bridge import repairs
from outlast.bridge.errors import refuses_any_request
from outlast.bridge.messages import dump, json_size

NOTE = "outlast_repairs"
Mends: TypeAlias = dict[str, int]  # by name, each with a count from the end, which a cut at the front leaves true

_MENDS: dict[str, Callable[[list[ModelMessage], int], list[ModelMessage]]] = {
    "filtered_replies": lambda messages, _: repairs.without_filtered_replies(messages),
    "unanswered": repairs.without_unanswered,
    "files": lambda messages, _: repairs.without_old_files(messages),
    "thinking": lambda messages, _: repairs.without_thinking(messages),
    "provider_state": lambda messages, _: repairs.without_provider_state(messages),
    "old_exchanges": repairs.without_old_exchanges,
    "long_results": repairs.with_short_results,
}


class Mender:
    """For one request."""

    def __init__(self) -> None:
        self.mends: Mends = {}
        self._messages: list[ModelMessage] = []
        self._untried: Iterator[Mends] | None = None

    def to_send(self, messages: list[ModelMessage]) -> list[ModelMessage]:
        self._messages = []
        for message in messages:
            if message.metadata and isinstance(message, ModelResponse) and self._messages:
                self._messages = _mended(self._messages, message.metadata.get(NOTE))
            self._messages.append(message)
        if any(map(repairs.is_filtered, self._messages)):
            self.mends["filtered_replies"] = 1
        return _mended(self._messages, self.mends)

    def has_another_try(self, error: Exception | None) -> bool:
        """With no error, it was the reply that a filter blocked."""
        refusals = [] if error is None else [each for each in _members(error) if _is_about_the_request(each)]
        if error and not refusals:
            return False
        self._untried = self._untried or _candidates(self._messages, refusals)
        refused = [self._messages, _mended(self._messages, self.mends)]
        mends = next((each for each in self._untried if _mended(self._messages, each) not in refused), None)
        self.mends = mends or {}
        return bool(mends)

    def note_in(self, response: ModelResponse) -> None:
        if self.mends:
            response.metadata = {**(response.metadata or {}), NOTE: self.mends}


def _mended(messages: list[ModelMessage], mends: Any) -> list[ModelMessage]:
    """A caller's history may hold any note."""
    for name, mend in _MENDS.items() if mends and isinstance(mends, dict) else ():
        if type(count := mends.get(name)) is int and count >= 0 and isinstance(messages[-1], ModelRequest):
            messages = mend(messages, count)
    return messages


def _members(error: Exception) -> list[Exception]:
    return [e for each in error.exceptions for e in _members(each)] if isinstance(error, ExceptionGroup) else [error]


def _is_about_the_request(error: Exception) -> bool:
    by_status = isinstance(error, ModelHTTPError) and error.status_code in (400, 413, 422)
    by_text = repairs.has_stale_provider_state(error) or repairs.is_too_large(error)
    return by_text or ((by_status or isinstance(error, ModelRequestRejectedError)) and not refuses_any_request(error))


def _candidates(messages: list[ModelMessage], refusals: list[Exception]) -> Iterator[Mends]:
    is_left_over = len(messages) > 1 and isinstance(messages[-2], ModelRequest) and _asks(messages[-1])
    unanswered = {"unanswered": len(messages[-1].parts)} if is_left_over else {}
    if not refusals:
        yield from [unanswered, unanswered | {"old_exchanges": 0}] if unanswered else []
    elif any(isinstance(e, ModelContextWindowExceededError) or repairs.is_too_long(e) for e in refusals):
        yield from _shorter(messages, unanswered)
    elif any(map(repairs.is_too_large, refusals)):
        yield {"files": 1}
        yield from ({"files": 1} | mends for mends in _shorter(messages, unanswered))
    elif any(map(repairs.has_stale_thinking, refusals)):
        yield {"thinking": 1}
    elif any(map(repairs.has_stale_provider_state, refusals)):
        yield {"provider_state": 1}
    else:
        yield from ({"files": 1}, unanswered, {"provider_state": 1}, {"files": 1, "provider_state": 1} | unanswered)
        if unanswered:  # the run before this one got no answer either, so the conversation is wedged
            yield unanswered | {"old_exchanges": 0}


def _shorter(messages: list[ModelMessage], unanswered: Mends) -> Iterator[Mends]:
    """Halve the earlier exchanges until none is left, and then the results that this one has whole."""
    mends: Mends = {}
    if unanswered and 2 * json_size(dump(_mended(messages, unanswered))) < json_size(dump(messages)):
        yield (mends := unanswered)
    later, exchanges = sum(isinstance(message, ModelResponse) for message in messages), []
    for before, message in pairwise([ModelRequest([]), *messages]):
        later -= isinstance(message, ModelResponse)
        if _asks(message) and not (isinstance(before, ModelResponse) and before.tool_calls):
            exchanges.append(later)
    while exchanges[1:]:
        exchanges = exchanges[len(exchanges) // 2 :]
        yield (mends := mends | {"old_exchanges": exchanges[0]})
    yield (mends := mends | unanswered)
    whole = exchanges[0] if exchanges else 0
    while whole:
        whole //= 2
        yield mends | {"long_results": whole}


def _asks(message: ModelMessage) -> bool:
    kinds = {type(part) for part in message.parts}
    return UserPromptPart in kinds and ToolReturnPart not in kinds
