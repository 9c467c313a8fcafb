"""A workspace's files as one sealed zip. History holds only where it is, its digest and its counts."""

import io
import re
import zipfile
from pathlib import Path
from typing import TypeAlias

from outlast.engine.codec import Codec
from outlast.engine.workflow import Json
from outlast.features.workspace import Workspace

Files: TypeAlias = dict[str, bytes]


class CannotKeep(ValueError):
    """It says what the workspace would hold."""


def archive_of(codec: Codec, snapshot: Json) -> zipfile.ZipFile:
    """Raises `CorruptHistory` if it is missing or was altered."""
    return zipfile.ZipFile(io.BytesIO(codec.get_file(snapshot["place"], snapshot["digest"])))


def load(codec: Codec, snapshot: Json) -> Files:
    with archive_of(codec, snapshot) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def save(codec: Codec, place: str, files: Files) -> Json:
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    digest = codec.put_file(place, packed.getvalue())
    return {"place": place, "digest": digest, "size": sum(map(len, files.values())), "files": len(files)}


def write_to(folder: Path, files: Files) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def paths_in(folder: Path) -> list[Path]:
    """Regular files alone: a link could lead anywhere."""
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def read_from(folder: Path, caps: Workspace) -> Files:
    if len(paths := paths_in(folder)) > caps.max_files:
        raise CannotKeep(f"{len(paths):,} files, and the limit is {caps.max_files:,}")
    if (size := sum(path.stat().st_size for path in paths)) > caps.max_bytes:
        raise CannotKeep(f"{size:,} bytes, and the limit is {caps.max_bytes:,}")
    if any(re.search("[\ud800-\udfff]", path.as_posix()) for path in paths):
        raise CannotKeep("a file whose name is not UTF-8")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
