"""Replaces a saved model so that, whenever the process is killed, old and new files never load together.

Loaders take the single file if there is one, and else follow the index. So one rename switches the weights.
"""

import contextlib
import filecmp
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CONFIG = "config.json"
_INTERRUPTED = (
    b"A save was interrupted while it changed the configuration, so this file is not JSON. Save again.\n"
    b"The weights are wholly old or wholly new. The old configuration, if there was one, follows.\n"
)


class StagingFolder:
    """A hidden folder inside `folder`, where a save is finished before any of it replaces the last one."""

    def __init__(self, folder: Path, variant: str | None) -> None:
        suffix = f".{variant}" if variant else ""
        self.stem = f"model{suffix}"
        self._folder, self._index = folder, folder / f"model.safetensors.index{suffix}.json"
        self._root = folder / f".{self.stem}-{uuid.uuid4().hex}.draft"
        self.weights, self.configuration = self._root / "weights", self._root / "configuration"

    def __enter__(self) -> "StagingFolder":
        self._folder.mkdir(parents=True, exist_ok=True)
        self._remove_staging_folders()
        self.weights.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._remove_staging_folders()

    def publish(self, index: dict[str, Any] | None) -> None:
        """`index` is None for a single file."""
        names = sorted(os.listdir(self.weights))
        with self._changing_configuration():
            if index is None:
                for name in names:
                    (self.weights / name).replace(self._folder / name)
                self._index.unlink(missing_ok=True)
            else:
                self._publish_shards(names, index)
                (self._folder / f"{self.stem}.safetensors").unlink(missing_ok=True)
        for path in self._named(rf"{re.escape(self.stem)}-\d+-of-\d+\.safetensors"):
            if path.name not in names:
                path.unlink()

    def _publish_shards(self, names: list[str], index: dict[str, Any]) -> None:
        """The old index may name the same files, so it must change before the first of them does.

        So the new files get hard links in the staging folder, and an index of those links replaces the old
        one. Then the files move into place, and the final index replaces that one.
        """
        try:
            for name in names:
                os.link(self.weights / name, self._root / name)
        except OSError:  # without hard links, nothing loads until the new index is there
            self._index.unlink(missing_ok=True)
        else:
            links = {key: f"{self._root.name}/{name}" for key, name in index["weight_map"].items()}
            self._write_index(index | {"weight_map": links})
        for name in names:
            (self.weights / name).replace(self._folder / name)
        self._write_index(index)

    @contextlib.contextmanager
    def _changing_configuration(self) -> Iterator[None]:
        """No one rename changes both weights and configuration, so meanwhile the latter is unreadable."""
        files = (path for path in sorted(self.configuration.rglob("*")) if path.is_file())
        places = {path: self._folder / path.relative_to(self.configuration) for path in files}
        if all(old.is_file() and filecmp.cmp(new, old, shallow=False) for new, old in places.items()):
            yield
            return
        config = self._folder / _CONFIG
        if config in places.values():
            earlier = config.read_bytes() if config.is_file() else b""
            self._write(config, _INTERRUPTED + earlier.removeprefix(_INTERRUPTED))
        yield
        for new, old in sorted(places.items(), key=lambda pair: pair[1] == config):
            old.parent.mkdir(parents=True, exist_ok=True)
            new.replace(old)

    def _write_index(self, index: dict[str, Any]) -> None:
        self._write(self._index, (json.dumps(index, indent=2) + "\n").encode())

    def _write(self, path: Path, data: bytes) -> None:
        (self._root / path.name).write_bytes(data)
        (self._root / path.name).replace(path)

    def _remove_staging_folders(self) -> None:
        """Also those of killed saves, but not one that holds the files which the index names."""
        index = self._index.read_bytes() if self._index.is_file() else b""
        for path in self._named(rf"\.{re.escape(self.stem)}-[0-9a-f]{{32}}\.draft"):
            if json.dumps(path.name).strip('"').encode() not in index:
                shutil.rmtree(path, ignore_errors=True)

    def _named(self, pattern: str) -> list[Path]:
        return [path for path in self._folder.iterdir() if re.fullmatch(pattern, path.name)]
