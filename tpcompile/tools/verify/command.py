"""The command: reads its flags, refuses what cannot fit, starts the ranks and prints the conclusion."""

import argparse
import functools
import logging
import os
import warnings
from dataclasses import replace
from typing import Any

from tpcompile.api.limits import MAX_PROCESSES
from tpcompile.errors import ShardingError
from tpcompile.integrations.transformers import from_config
from tpcompile.tools.loading.loader import load
from tpcompile.tools.local_ranks import RankKilled, RankPlace, device_type_for, devices_text, run_on_ranks
from tpcompile.tools.scenario import Scenario

from .conclusion import Conclusion
from .run import DEFAULT_LENGTH, VerifyJob, verify_on_rank

# Copies of the weights beyond one for each rank: gradients, recorded values and the unsharded runs.
_COPIES = 12
_OVERLAPS = {"auto": True, "always": "always", "off": False}


def run(arguments: argparse.Namespace) -> int:
    job = _job_of(arguments)
    scenario = job.scenario
    device_type = device_type_for(scenario.ranks)
    devices = devices_text(scenario.ranks, device_type)
    print(f"Running {scenario.model} unsharded, and on {scenario.mesh_text} on {devices}", flush=True)
    try:
        conclusion = run_on_ranks(functools.partial(_run_rank, job), scenario.ranks, device_type)
    except RankKilled as failure:
        raise RankKilled(f"{failure} Try fewer --layers.") from None
    assert conclusion is not None  # the first rank compares
    print(conclusion.text)
    return 0 if conclusion.agrees else 1


def _run_rank(job: VerifyJob, place: RankPlace) -> Conclusion | None:
    logging.disable(logging.WARNING)  # every rank would repeat torch's warnings
    warnings.simplefilter("ignore")
    return verify_on_rank(job, place.mesh(job.scenario.mesh), place.folder)


def _job_of(arguments: argparse.Namespace) -> VerifyJob:
    scenario = Scenario.from_arguments(arguments)
    if scenario.ranks > MAX_PROCESSES:
        raise ShardingError(
            f"The mesh has {scenario.ranks:,} ranks, and verify starts at most {MAX_PROCESSES} processes. "
            "Shorten the axes that split the batch: 2 ranks on each will do."
        )
    if scenario.batch is None and not scenario.is_function:
        scenario = replace(scenario, batch=2 * scenario.replicas)
    options = {name: getattr(arguments, name) for name in ("kernels", "transport", "codegen")}
    options["overlap"] = _OVERLAPS[arguments.overlap]
    job = VerifyJob(scenario, options, arguments.dynamic, arguments.loss_only)
    if scenario.is_function:
        if arguments.config:
            raise ShardingError("--config changes a Hugging Face config. Edit the function instead.")
        return replace(job, layers=arguments.layers)
    scenario = replace(scenario, dtype=scenario.dtype or "float32")
    return replace(job, scenario=scenario, config_changes=_config_changes(scenario, arguments))


def _config_changes(scenario: Scenario, arguments: argparse.Namespace) -> dict[str, Any]:
    """Refuses a model that, even with them, would not fit in memory."""
    on_meta = functools.partial(load, scenario, default_length=DEFAULT_LENGTH)
    model: Any = on_meta().model
    if changes := from_config.config_changes(model.config, arguments.layers, arguments.config):
        model = on_meta(config_changes=changes).model
    needed = (scenario.ranks + _COPIES) * sum(parameter.nbytes for parameter in model.parameters())
    available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > available:
        raise ShardingError(
            f"Verifying {scenario.model} takes about {needed / 1e9:,.0f} GB, and this machine "
            f"has {available / 1e9:,.0f} GB. Shrink it, as with --layers 1 --config vocab_size=1024."
        )
    return changes
