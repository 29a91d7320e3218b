"""The command: reads its flags, refuses what cannot fit, starts the ranks and prints the verdict."""

import argparse
import functools
import logging
import os
import sys
import warnings
from dataclasses import replace
from typing import Any

from torch.distributed.device_mesh import init_device_mesh

from tpcompile.errors import ShardingError, suggestion
from tpcompile.tools.loading import load
from tpcompile.tools.local_ranks import (
    RankFailure,
    RankKilled,
    RankPlace,
    device_type_for,
    devices_text,
    run_on_ranks,
)
from tpcompile.tools.setting import Setting

from .shrinking import with_fewer_layers
from .text import Conclusion
from .trial import DEFAULT_LENGTH, Trial, run_trial

MAX_RANKS = 64
# Of the whole model's weights, beside the one that each rank builds: gradients, records and plain runs.
_COPIES = 12
_OVERLAPS = {"auto": True, "always": "always", "off": False}


def run(arguments: argparse.Namespace) -> int:
    trial = _trial_of(arguments)
    setting = trial.setting
    mesh = ",".join(f"{name}={size}" for name, size in setting.mesh.items())
    device_type = device_type_for(setting.ranks)
    devices = devices_text(setting.ranks, device_type)
    print(f"Running {setting.model} whole, and on {mesh} on {devices}", flush=True)
    try:
        verdict = run_on_ranks(functools.partial(_run_rank, trial), setting.ranks, device_type)
    except RankFailure as failure:
        print(f"{failure}{' Try fewer --layers.' * isinstance(failure, RankKilled)}", file=sys.stderr)
        return 1
    assert verdict is not None  # the first rank judges
    print(verdict.text)
    return 0 if verdict.agrees else 1


def _run_rank(trial: Trial, site: RankPlace) -> Conclusion | None:
    logging.disable(logging.WARNING)  # every rank would repeat torch's remarks
    warnings.simplefilter("ignore")
    sizes = trial.setting.mesh
    mesh = init_device_mesh(site.device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return run_trial(trial, mesh, site.folder)


def _trial_of(arguments: argparse.Namespace) -> Trial:
    setting = Setting.from_arguments(arguments)
    if setting.ranks > MAX_RANKS:
        raise ShardingError(
            f"The mesh has {setting.ranks:,} ranks, and verify starts at most {MAX_RANKS} processes. "
            "Shorten the axes that split the batch: 2 ranks on each will do."
        )
    if setting.batch is None and not setting.is_function:
        setting = replace(setting, batch=2 * setting.replicas)
    options = {name: getattr(arguments, name) for name in ("kernels", "transport", "codegen")}
    options["overlap"] = _OVERLAPS[arguments.overlap]
    trial = Trial(setting, options, arguments.dynamic, arguments.loss_only)
    if setting.is_function:
        if arguments.config:
            raise ShardingError("--config changes a Hugging Face config. Edit the function instead.")
        return replace(trial, layers=arguments.layers)
    setting = replace(setting, dtype=setting.dtype or "float32")
    return replace(trial, setting=setting, config_changes=_config_changes(setting, arguments))


def _config_changes(setting: Setting, arguments: argparse.Namespace) -> dict[str, Any]:
    on_meta = functools.partial(load, setting, default_length=DEFAULT_LENGTH)
    model: Any = on_meta().model
    changes = with_fewer_layers(model.config, arguments.layers) if arguments.layers else {}
    for path, value in arguments.config:
        *outer, key = path.split(".")
        config, table = model.config, changes
        for name in (*outer, key):
            if not hasattr(config, name):
                known = suggestion(name, getattr(config, "__dict__", ()), always=True)
                raise ShardingError(f"The config of {setting.model} has no {path!r}. {known}")
            config = getattr(config, name)
        for name in outer:
            table = table.setdefault(name, {})
        table[key] = value
    _require_memory(setting, on_meta(config_changes=changes).model if changes else model)
    return changes


def _require_memory(setting: Setting, model: Any) -> None:
    needed = (setting.ranks + _COPIES) * sum(parameter.nbytes for parameter in model.parameters())
    at_hand = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > at_hand:
        raise ShardingError(
            f"Running {setting.model} whole and sharded takes about {needed / 1e9:,.0f} GB, and this machine "
            f"has {at_hand / 1e9:,.0f} GB. Shrink it, as with --layers 1 --config vocab_size=1024."
        )
