"""What a caller may hand to Pydantic AI, checked here so that a mistake is refused and not run."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, field_validator
from pydantic_core import to_json

from outlast.engine.workflow import Json

MAX_CLIENT_TOOLS = 128
_MAX_BYTES = {"parameters_json_schema": 64 * 1024, "metadata": 16 * 1024}


class _File(BaseModel):
    identifier: str | None = None
    vendor_metadata: Json | None = None


class _Inline(_File):
    model_config = ConfigDict(val_json_bytes="base64")

    kind: Literal["binary"]
    data: bytes
    media_type: str


class _Linked(_File):
    """Any other file would be read with the deployment's own rights, not the caller's."""

    kind: Literal["image-url", "audio-url", "video-url", "document-url"]
    url: str = Field(pattern=r"^https?://")
    force_download: Literal[False] = False
    media_type: str | None = None


_FILE: TypeAdapter[Any] = TypeAdapter(Annotated[_Inline | _Linked, Field(discriminator="kind")])


def _check_files(input: str | list[str | Json]) -> str | list[str | Json]:
    for item in input if isinstance(input, list) else ():
        if not isinstance(item, str):
            _FILE.validate_json(to_json(item))
    return input


Input = Annotated[
    Annotated[str, Field(min_length=1)] | Annotated[list[str | Json], Field(min_length=1)],
    AfterValidator(_check_files),
    Field(description="Text, or a list of text and files in Pydantic AI's JSON: inline, or at an http or https URL."),
]


class ClientTool(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1, max_length=256)
    description: str | None = Field(None, max_length=16_384)
    parameters_json_schema: Json = {"type": "object", "properties": {}}
    metadata: Json | None = None

    @field_validator("parameters_json_schema", "metadata")
    @classmethod
    def _fits(cls, value: Json | None, info: Any) -> Json | None:
        if len(to_json(value)) > (limit := _MAX_BYTES[info.field_name]):
            raise ValueError(f"it is over {limit:,} bytes")
        if info.field_name != "metadata" and (value or {}).get("type") != "object":
            raise ValueError("its `type` must be `object`")
        return value


def _check_names(toolsets: list[list[ClientTool]]) -> list[list[ClientTool]]:
    names = [tool.name for toolset in toolsets for tool in toolset]
    if len(names) > MAX_CLIENT_TOOLS or len(set(names)) < len(names):
        raise ValueError(f"they may hold {MAX_CLIENT_TOOLS} tools at most, each with a name of its own")
    return toolsets


ClientToolsets = Annotated[
    list[list[ClientTool]],
    Field(max_length=32, description="In place of all of the agent's. It must have `allow_run_override`."),
    AfterValidator(_check_names),
]
