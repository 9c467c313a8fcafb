"""Blobs in a folder, for a deployment on one machine."""

import os
import shutil
import tempfile
from pathlib import Path


class FolderBlobs:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, data: bytes) -> None:
        path = self._root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)

    def get(self, key: str) -> bytes:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            raise KeyError(key) from None

    def delete_all(self, folder: str, but: str | None = None) -> int:
        files = [path for path in (self._root / folder).rglob("*") if path.is_file() and path.name != but]
        for path in files:
            path.unlink(missing_ok=True)
        if not but:
            shutil.rmtree(self._root / folder, ignore_errors=True)
        return len(files)
