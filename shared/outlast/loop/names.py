"""Names that are stored in the clear: of kinds, routes, labels, tags and tenants."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

KIND_PATTERN = r"^[a-z0-9_-]{1,64}$"
PLAIN = r"^[A-Za-z0-9._:@+-]{1,128}$"  # of tenants and ids, which reach SQL and logs
DEFAULT_MODEL = "default"  # the route of a run that has chosen none


def _short(text: str) -> str:
    if len(text.encode()) > 128:
        raise ValueError("it is over 128 bytes")
    return text


def as_a_set(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({*names}))


Slug = Annotated[str, Field(pattern=KIND_PATTERN)]
Label = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,128}$"), AfterValidator(_short)]
Slugs = Annotated[tuple[Slug, ...], Field(max_length=256, strict=False), AfterValidator(as_a_set)]
Labels = Annotated[tuple[Label, ...], Field(max_length=256, strict=False), AfterValidator(as_a_set)]
Plain = Annotated[str, Field(pattern=PLAIN)]
TAG_NAME, TAG_VALUE = r"[A-Za-z0-9._-]{1,64}", r"[^\x00-\x1f\x7f-\x9f]{1,128}"
Tags = Annotated[
    dict[Annotated[str, Field(pattern=f"^{TAG_NAME}$")], Annotated[str, Field(pattern=f"^{TAG_VALUE}$")]],
    Field(max_length=16),
]
