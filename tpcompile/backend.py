"""The `torch.compile` backend."""

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from . import compat
from .api.marks import MARK_ATTRIBUTE
from .api.options import Options
from .api.report import Report, publish
from .compat.adoption import guard_condition, with_uncompiled_backward
from .compat.checks import dynamo_recovers_from
from .compat.cuda_graphs import captures
from .compat.patches import tracing_dynamic_dtensors
from .compat.static import at_fixed_sizes
from .compat.toolchain import missing_tool
from .compiler.dynamo.compile_regions import inline_regions
from .compiler.dynamo.consistency.calls import CallChecks
from .compiler.dynamo.consistency.failures import failing, groups_that_may_wait, refusing
from .compiler.dynamo.cuda_graphs import capture_only_steps
from .compiler.dynamo.custom_functions import separate_function_outputs
from .compiler.dynamo.dropout import expose_attention_dropout
from .compiler.dynamo.dtensor_info import read_dtensor_info
from .compiler.dynamo.in_flight import await_inputs
from .compiler.dynamo.lazy_peer_setup import connecting_first
from .compiler.dynamo.parameter_inputs import as_traced
from .compiler.dynamo.shared_views import return_bases
from .compiler.dynamo.specialize import specializing
from .compiler.dynamo.unread_outputs import watching_gathered
from .compiler.dynamo.unused_outputs import filling_gradients
from .compiler.dynamo.unwrap_parameters import shorten_calls
from .compiler.ir.dynamo_graph import example_of
from .compiler.pipeline import Pipeline
from .errors import ShardingError, suggestion
from .integrations.xla import lower_xla_marks
from .model.gathered import refuse_traced_writes, watch_weights
from .runtime.boundary import MARK
from .runtime.consistency.compare import announce_failure
from .runtime.late_groups import with_stand_ins

Run = Callable[..., Any]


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
        pipeline.result.declined += inline_regions(module)
        separate_function_outputs(module)
        checks = CallChecks(module, pipeline.options, mode)
        weight_outputs = refuse_traced_writes(module, inputs)
        _apply_recorded_marks(module, inputs)
        converting = as_traced(module, inputs)
        with_groups = lower_xla_marks(module)
        pipeline.survey = read_dtensor_info(module)
        inputs, shortened = shorten_calls(module, inputs)
        inputs, awaiting = await_inputs(inputs)
        pipeline.result.declined += expose_attention_dropout(module)
        settings, marking = capture_only_steps(module, settings, pipeline.result)
        taking_views = return_bases(module)
        options, surveyed, declined = (
            pipeline.options,
            pipeline.survey,
            list(pipeline.result.declined),
        )
        run = _lower(pipeline, module, inputs, settings)
    with with_stand_ins():
        checks.expect(pipeline, captures(settings))

    def lower_again(graph: fx.GraphModule, examples: list[Any], checks: CallChecks) -> tuple[Pipeline, Run]:
        again = Pipeline(options)
        again.survey, again.result.declined = surveyed, list(declined)
        with _dumping(again, graph):
            compiled = _lower(again, graph, examples, settings)
        checks.expect(again, captures(settings))
        return again, compiled

    def compile_again(checks: CallChecks, report: Report, arguments: list[Any]) -> Run:
        again, compiled = lower_again(module, arguments, checks)
        publish(again.report)
        return compiled

    def checked(run: Run, of: Pipeline, checks: CallChecks, is_dynamic: bool) -> Run:
        again = functools.partial(compile_again, checks, of.report)
        run = connecting_first(run, of.presumptions, is_dynamic, again)
        return checks.before(shortened(awaiting(taking_views(filling_gradients(module, run)))))

    def compile_static(arguments: Sequence[Any]) -> Run:
        own, unwrapped = copy.copy(checks), shortened(awaiting(lambda *args: args))(*arguments)
        try:
            with at_fixed_sizes(module, unwrapped) as (graph, examples):
                static, compiled = lower_again(graph, examples, own)
        except Exception as error:
            announce_failure(groups_that_may_wait(module), "compile for these sizes alone", error)
            raise
        publish(static.report)
        return checked(compiled, static, own, is_dynamic=False)

    run = checked(run, pipeline, checks, any(isinstance(x, torch.SymInt | torch.SymFloat) for x in inputs))
    traced = [example_of(node) for node in module.graph.find_nodes(op="placeholder")]
    run = with_groups(specializing(run, traced, compile_static))
    run = watching_gathered(module, pipeline.gathered_outputs, marking(run))
    return watch_weights(converting(run), inputs, weight_outputs)


def _lower(pipeline: Pipeline, module: fx.GraphModule, inputs: list[Any], settings: Mapping[str, Any]) -> Run:
    stages = (module, inputs, pipeline.run_joint, pipeline.run_half)
    with (
        with_stand_ins(),
        tracing_dynamic_dtensors() if pipeline.survey.axes else contextlib.nullcontext(),
    ):
        if pipeline.options.codegen == "eager":
            run = compat.compile_op_by_op(*stages, compat.select_decomp_table())
        else:
            run = compat.compile_with_inductor(*stages, settings)
    wraps_gradients = pipeline.has_backward and any(isinstance(x, DTensor) for x in inputs)
    return with_uncompiled_backward(run) if wraps_gradients else run


def _dumping(pipeline: Pipeline, module: fx.GraphModule) -> contextlib.AbstractContextManager[None]:
    if pipeline.options.dump is None:
        return contextlib.nullcontext()
    from .tools.dump import dumping

    return dumping(pipeline, module, pipeline.options.dump)


def _inductor_settings(mode: str | None) -> dict[str, Any]:
    modes = compat.inductor_modes()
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
            compat.guard_attribute(node, MARK_ATTRIBUTE, text)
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
