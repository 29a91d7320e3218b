"""The `torch.compile` backend."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from . import torch_internals
from .errors import ShardingError, suggestion
from .first_run import connecting_first
from .frontend.captures import capture_only_steps
from .frontend.checks.calls import CallChecks
from .frontend.checks.failures import failing, groups_that_may_wait, refusing
from .frontend.compile_regions import inline_regions
from .frontend.dropout import expose_attention_dropout
from .frontend.gathered import refuse_traced_writes, watch_weights
from .frontend.in_flight import await_inputs
from .frontend.marks import MARK_ATTRIBUTE
from .frontend.shared_views import return_bases
from .frontend.shortcuts import shorten_calls
from .frontend.survey import survey
from .frontend.unread_outputs import watching_gathered
from .frontend.unused_outputs import filling_gradients
from .frontend.xla import lower_xla_marks
from .options import Options
from .passes.pipeline import Pipeline
from .report import publish
from .runtime.boundary import MARK
from .torch_internals.adoption import (
    guard_condition,
    leave_gradient_wrapping_uncompiled,
    tracing_dynamic_dtensors,
)
from .torch_internals.checks import dynamo_recovers_from
from .torch_internals.cuda_graphs import captures
from .torch_internals.toolchain import missing_tool

leave_gradient_wrapping_uncompiled()


def compile_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    watch: Callable[[Pipeline], object] | None = None,
) -> Callable[..., Any]:
    """`watch` is given the pipeline before it runs, so that it can observe the passes."""
    if options:  # Dynamo tells backends apart by this dict, which the caller may change and pass again
        guard_condition(functools.partial(operator.eq, options, dict(options)), "the options are unchanged")
    try:
        pipeline = Pipeline(Options.parse(options))
        if watch:
            watch(pipeline)
        run = compile_with(pipeline, module, inputs, mode)
        publish(pipeline.report)
        return run
    except Exception as error:
        peers = [] if (options or {}).get("checks") is False else groups_that_may_wait(module)
        # Dynamo wraps what a backend raises, and may swallow it. Raised on the call, it arrives as it is.
        if mistake := _mistake_behind(error):
            return refusing(peers, mistake)
        if not peers or dynamo_recovers_from(error):
            raise
        return failing(peers, error)


def compile_with(pipeline: Pipeline, module: fx.GraphModule, inputs: list[Any], mode: str | None) -> Any:
    settings: Mapping[str, Any] = _inductor_settings(mode)
    with _dumping(pipeline, module):
        pipeline.report.declined += inline_regions(module)
        checks = CallChecks(module, pipeline.options, mode)
        weight_outputs = refuse_traced_writes(module, inputs)
        _apply_recorded_marks(module, inputs)
        with_groups = lower_xla_marks(module)
        pipeline.survey = survey(module)
        inputs, shortened = shorten_calls(module, inputs)
        inputs, awaiting = await_inputs(inputs)
        pipeline.report.declined += expose_attention_dropout(module)
        settings, marking = capture_only_steps(module, settings, pipeline.report)
        taking_views = return_bases(module)
        declined = list(pipeline.report.declined)
        run = _lower(pipeline, module, inputs, settings)
    checks.expect(pipeline, captures(settings))

    def compile_again(arguments: list[Any]) -> Any:
        second = Pipeline(pipeline.options)
        second.survey, second.report.declined = pipeline.survey, list(declined)
        with _dumping(second, module):
            compiled = _lower(second, module, arguments, settings)
        checks.expect(second, captures(settings))
        vars(pipeline.report).update(vars(second.report))  # the first graph never ran
        return compiled

    is_dynamic = any(isinstance(x, torch.SymInt | torch.SymFloat) for x in inputs)
    run = connecting_first(run, pipeline.presumptions, is_dynamic, compile_again)
    run = with_groups(checks.before(shortened(awaiting(taking_views(filling_gradients(module, run))))))
    run = watching_gathered(module, pipeline.gathered_outputs, marking(run))
    return watch_weights(run, inputs, weight_outputs)


def _lower(pipeline: Pipeline, module: fx.GraphModule, inputs: list[Any], settings: Mapping[str, Any]) -> Any:
    stages = (module, inputs, pipeline.run_joint, pipeline.run_half)
    with tracing_dynamic_dtensors() if pipeline.survey.axes else contextlib.nullcontext():
        if pipeline.options.codegen == "eager":
            return torch_internals.compile_op_by_op(*stages, torch_internals.select_decomp_table())
        return torch_internals.compile_with_inductor(*stages, settings)


def _dumping(pipeline: Pipeline, module: fx.GraphModule) -> contextlib.AbstractContextManager[None]:
    if pipeline.options.dump is None:
        return contextlib.nullcontext()
    from .debug.dump import dumping

    return dumping(pipeline, module, pipeline.options.dump)


def _inductor_settings(mode: str | None) -> dict[str, Any]:
    modes = torch_internals.inductor_modes()
    if (mode or "default") not in modes:
        raise ShardingError(f"There is no mode {mode!r}. {suggestion(mode, modes)}")
    return modes[mode or "default"]


def _apply_recorded_marks(module: fx.GraphModule, inputs: list[Any]) -> None:
    """Turns marks made outside compiled code into marks at the top of the graph."""
    placeholders = module.graph.find_nodes(op="placeholder")
    first = next(node for node in module.graph.nodes if node.op != "placeholder")
    for node, value in zip(placeholders, inputs, strict=True):
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            text = getattr(value, MARK_ATTRIBUTE, None)
            torch_internals.guard_attribute(node, MARK_ATTRIBUTE, text)
            if text is not None:
                with module.graph.inserting_before(first):
                    module.graph.call_function(MARK, (node, text))
    module.recompile()


def _mistake_behind(error: BaseException | None) -> str | None:
    while error is not None:
        if message := str(error) if isinstance(error, ShardingError) else missing_tool(error):
            return message
        error = getattr(error, "inner_exception", None) or error.__cause__
    return None
