"""Tell a chat completions stream that was cut from one whose server never says why it finished."""

from contextvars import ContextVar
from typing import Any

from pydantic_ai.exceptions import ModelConnectionError

DOUBTS_STREAMS = ContextVar("outlast_doubts_streams", default=False)


class MayBeCut(ModelConnectionError):
    pass


def refuse_if_cut(stream: Any) -> None:
    """Pydantic AI takes a missing finish reason for `stop`. Here only the usage, or `[DONE]`, stands in for one."""
    decoder = getattr(getattr(getattr(stream, "_response", None), "source", None), "_decoder", None)
    if not (DOUBTS_STREAMS.get() and decoder and hasattr(stream, "_missing_finish_reason")):
        return
    decode, assume, is_done = decoder.decode, stream._missing_finish_reason, False

    def decode_and_watch(line: str) -> object:
        nonlocal is_done
        is_done |= line.removeprefix("data:").strip() == "[DONE]"
        return decode(line)

    def assume_if_whole() -> object:
        if not (is_done or stream._usage_received):
            raise MayBeCut(model_name=stream.model_name, message="the stream ended with no finish", phase="read")
        return assume()

    decoder.decode, stream._missing_finish_reason = decode_and_watch, assume_if_whole
