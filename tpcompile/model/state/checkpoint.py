"""Reads and writes safetensors files, with no more than one tensor in memory."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from tpcompile.errors import ShardingError

_INDEX = "*.safetensors.index.json"
_ONE_OF_SEVERAL = re.compile(r".*-\d+-of-(?!0*1\.)\d+\.safetensors")


class Checkpoint:
    """A safetensors file, or a folder with one or with an index of several."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        from safetensors import SafetensorError

        self._files: dict[str, Path] = {}
        self.on_meta: dict[str, torch.Tensor] = {}  # their shapes and types
        for file in _files_at(Path(path).expanduser()):
            try:
                with _opened(file) as contents:
                    for key in contents.offset_keys():
                        self._files[key] = file
                        self.on_meta[key] = torch.empty_like(contents.get_tensor(key), device="meta")
            except (OSError, SafetensorError) as error:
                raise ShardingError(
                    f"Cannot read {file}: {error}. Give complete safetensors files, on every rank."
                ) from None

    def read(self, key: str) -> torch.Tensor:
        """The file is mapped anew, so that the pages read leave this process with the tensor."""
        with _opened(self._files[key]) as contents:
            return contents.get_tensor(key)


def _opened(file: Path) -> Any:
    from safetensors import safe_open

    return safe_open(file, "pt")


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        # In from_pretrained's order: one file, and else an index.
        for pattern in ("model.safetensors", "model.safetensors.index.json", _INDEX, "*.safetensors"):
            if found := sorted(path.glob(pattern)):
                break
        if len(found) != 1:
            raise ShardingError(
                f"{path} holds {len(found) or 'no'} safetensors checkpoints. Name one file or index, or "
                "use torch.distributed.checkpoint.load for a checkpoint that it saved."
            )
        if _ONE_OF_SEVERAL.fullmatch(found[0].name):
            raise ShardingError(
                f"{path} holds {found[0].name}, but no index and none of the other files. "
                "A save or a download was interrupted: repeat it."
            )
        path = found[0]
    elif not path.exists():
        raise ShardingError(
            f"There is no checkpoint at {path}. Give a folder or a safetensors file that every rank can "
            "read. For a name on the Hugging Face Hub, pass huggingface_hub.snapshot_download(name)."
        )
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShardingError(
            f'Cannot read the index {path}: {error!r}. It should read {{"weight_map": {{name: file}}}}.'
        ) from None


def write_files(
    on_meta: Mapping[Path, Mapping[str, torch.Tensor]], tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Lays each file out from its `meta` tensors, and then writes the real ones as they arrive.

    The writers of safetensors and of `torch.distributed.checkpoint` hold all of a file's tensors at once.
    """
    places: dict[str, tuple[Path, int]] = {}
    for file, tensors_of_file in on_meta.items():
        header, offsets = _header(tensors_of_file)
        file.write_bytes(header)
        places |= {key: (file, len(header) + offset) for key, offset in offsets.items()}
    for key, tensor in tensors:
        file, offset = places.pop(key)
        with file.open("r+b") as stream:
            stream.seek(offset)
            stream.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        del tensor
    assert not places, f"{list(places)} were not written"


def _header(on_meta: Mapping[str, torch.Tensor]) -> tuple[bytes, dict[str, int]]:
    from safetensors import deserialize
    from safetensors.torch import save

    samples = {str(t.dtype): torch.zeros(1, dtype=t.dtype, device="cpu") for t in on_meta.values()}
    dtypes = {name: entry["dtype"] for name, entry in deserialize(save(samples))}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for key, t in sorted(on_meta.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        offsets[key], end = end, end + t.nbytes
        entries[key] = {"dtype": dtypes[str(t.dtype)], "shape": t.shape, "data_offsets": (offsets[key], end)}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
