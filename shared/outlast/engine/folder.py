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

    def delete_all(self, owner: str) -> int:
        files = list((folder := self._root / owner).glob("*"))
        if folder.exists():
            shutil.rmtree(folder)
        return len(files)
