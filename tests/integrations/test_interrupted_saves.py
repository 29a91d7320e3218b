"""Wherever `save_pretrained` is killed, the folder loads as wholly old or wholly new, or not at all."""

import contextlib
import copy
import errno
import functools
import itertools
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tpcompile
from tests.support.checks import sharded_copy
from tests.support.pool import extended, on_ranks
from tests.support.state import assert_same_values, one_layer
from tpcompile.model.state.atomic_save import StagingFolder
from tpcompile.model.state.checkpoint import Checkpoint

ONE, FEW, MORE = "1GB", "80KB", "40KB"
_STEPS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
_observers = []


@functools.cache
def _observe_steps():
    def audit(event, arguments):
        if event in _STEPS and _observers:
            observer = _observers.pop()  # it takes steps of its own
            observer()
            _observers.append(observer)

    sys.addaudithook(audit)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def remains_of_kills(save, folder):
    """Copies of `folder` at each step that `save` takes on a file. No handler has tidied them."""
    states = []

    def observe():
        if (state := contents(folder)) not in states:
            states.append(state)

    _observe_steps()
    _observers.extend([observe] if dist.get_rank() == 0 else [])
    try:
        save(folder)
    finally:
        _observers.clear()
    for number, state in enumerate(states):
        (remains := folder.with_name(f"{folder.name}-{number}")).mkdir()
        for name, data in state.items():
            (remains / name).parent.mkdir(parents=True, exist_ok=True)
            (remains / name).write_bytes(data)
        yield remains


def marked(mark, changes_config):
    model = one_layer("llama", rms_norm_eps=mark if changes_config else 0.5)
    model.generation_config.max_length = int(mark) if changes_config else 9
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, mark)
    return model


def mark_of(load):
    """The one value in all that `load` finds, or None if it fails."""
    try:
        tensors = load()
    except (OSError, tpcompile.ShardingError):
        return None
    (mark,) = torch.cat([t.flatten() for t in tensors]).unique().tolist()
    return mark


def marks_in(folder, reference, variant, changes_config):
    """By `from_pretrained`, and by the reader of `materialize`."""

    def theirs():
        model = type(reference).from_pretrained(folder, variant=variant)
        settings = [model.config.rms_norm_eps, model.generation_config.max_length] * changes_config
        return [*model.parameters(), torch.tensor(settings)]

    def ours():
        names = (f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json")
        path = next((folder / name for name in names if (folder / name).exists()), folder)
        checkpoint = Checkpoint(path)
        assert checkpoint.on_meta.keys() == dict(reference.named_parameters()).keys()
        return list(map(checkpoint.read, checkpoint.on_meta))

    return mark_of(theirs), mark_of(ours)


@pytest.mark.parametrize(
    "before, after, how",
    [
        (FEW, FEW, ""),
        (ONE, FEW, ""),
        (FEW, ONE, "another config"),
        (FEW, FEW, "no hard links"),
        (None, FEW, "another config"),
        extended(ONE, ONE, ""),
        extended(FEW, ONE, ""),
        extended(MORE, FEW, "a variant"),
        extended(FEW, FEW, "a variant, another config"),
        extended(ONE, MORE, "another config"),
    ],
)
@on_ranks(2)
def test_a_kill_at_any_step(before, after, how, tmp_path):
    changes_config, variant = "another config" in how, "fp32" if "a variant" in how else None
    old, new = (marked(mark, changes_config) for mark in (1.0, 2.0))
    folder, model = tmp_path / "saved", sharded_copy(new, {"*.up_proj": "colwise"})
    if dist.get_rank() == 0:
        new.save_pretrained(tmp_path / "plain", max_shard_size=after, variant=variant)
        if before:
            old.save_pretrained(folder, max_shard_size=before, variant=variant)
    save = functools.partial(model.save_pretrained, max_shard_size=after, variant=variant)
    refusal = mock.patch("os.link", side_effect=OSError(errno.EPERM, "not supported"))
    with refusal if "no hard links" in how else contextlib.nullcontext():
        remains = list(remains_of_kills(save, folder))
    if dist.get_rank() != 0:
        return
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "plain"))
    assert (after == ONE) == (len(list(folder.glob("*.safetensors"))) == 1)
    found = [marks_in(each, old, variant, changes_config) for each in (*remains, folder)]
    theirs, ours = ([mark for mark, _ in itertools.groupby(marks)] for marks in zip(*found, strict=True))
    whole, with_a_gap = ([1, 2], [1, None, 2]) if before else ([None, 2], [None, 2])
    assert ours == (with_a_gap if "no hard links" in how else whole)
    assert theirs == (with_a_gap if changes_config else ours)


@on_ranks(2)
def test_a_save_after_a_kill_keeps_what_loads_and_then_tidies_up(tmp_path):
    old, new = (marked(mark, False) for mark in (1.0, 2.0))
    first, second = (sharded_copy(each, {"*.up_proj": "colwise"}) for each in (old, new))
    first.save_pretrained(folder := tmp_path / "saved", max_shard_size=FEW)
    names = sorted(os.listdir(folder))
    dist.barrier()
    for remains in remains_of_kills(functools.partial(second.save_pretrained, max_shard_size=FEW), folder):
        if ".draft/" in (remains / "model.safetensors.index.json").read_text():
            shutil.rmtree(folder)
            shutil.copytree(remains, folder)
    if dist.get_rank() == 0:
        assert sorted(os.listdir(folder)) != names
        (stale := folder / f".model-{'0' * 32}.draft").mkdir()
        with StagingFolder(folder, None):  # a save that fails
            assert not stale.exists()
        assert marks_in(folder, old, None, False) == (2, 2)
    dist.barrier()
    assert_same_values(tpcompile.materialize(copy.deepcopy(first), folder), new)
    first.save_pretrained(folder, max_shard_size=FEW)
    assert sorted(os.listdir(folder)) == names


def test_one_file_of_several_is_not_a_checkpoint(tmp_path):
    one_layer("llama").save_pretrained(tmp_path, max_shard_size=FEW)
    first, *others = sorted(tmp_path.glob("model*"))
    for path in others:
        path.unlink()
    with pytest.raises(tpcompile.ShardingError, match="interrupted"):
        Checkpoint(tmp_path)
    first.rename(tmp_path / "model-00001-of-00001.safetensors")
    assert Checkpoint(tmp_path).on_meta
