"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from . import torch_internals
from .debug.dump import Dump
from .errors import ShardingError, suggestion
from .frontend.dropout import expose_attention_dropout
from .frontend.gathered import refuse_traced_writes, watch_weights
from .frontend.marks import MARK_ATTRIBUTE
from .frontend.shortcuts import shorten_calls
from .options import Options
from .passes.pipeline import Pipeline
from .report import publish
from .runtime.boundary import MARK


def compile_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    try:
        return _compile(module, inputs, Options.parse(options), _inductor_settings(mode))
    except Exception as error:
        mistake = _mistake_behind(error)
        if mistake is None:
            raise
        message = str(mistake)

    # Dynamo wraps what a backend raises, and may even swallow it. Raised on the call, it arrives as it is.
    def refuse(*args: Any) -> Any:
        raise ShardingError(message)

    return refuse


def _compile(module: fx.GraphModule, inputs: list[Any], options: Options, settings: dict[str, Any]) -> Any:
    weight_outputs = refuse_traced_writes(module, inputs)
    _apply_recorded_marks(module, inputs)
    inputs, shortened = shorten_calls(module, inputs)
    dump = Dump(options.dump) if options.dump else None
    pipeline = Pipeline(options, dump.write_graph if dump else None)
    pipeline.report.declined += expose_attention_dropout(module)
    stages = (module, inputs, pipeline.run_joint, pipeline.run_half)
    try:
        if options.codegen == "eager":
            run = torch_internals.compile_op_by_op(*stages, torch_internals.select_decomp_table())
        else:
            run = torch_internals.compile_with_inductor(*stages, settings)
    finally:
        if dump:
            dump.write_report(pipeline.report)
    publish(pipeline.report)
    return watch_weights(shortened(run), inputs, weight_outputs)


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


def _mistake_behind(error: BaseException | None) -> ShardingError | None:
    while error is not None and not isinstance(error, ShardingError):
        error = getattr(error, "inner_exception", None) or error.__cause__
    return error
