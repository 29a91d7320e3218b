"""The `torch.compile` backend."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from .api.options import Options
from .api.report import publish
from .compat.checks import dynamo_recovers_from
from .compat.compilers import missing_tool
from .compat.guards import guard_condition
from .compiler.dynamo.consistency.failures import failing, groups_that_may_wait, refusing
from .compiler.runner import PipelineRunner
from .errors import ShardingError


def compile_graph(
    module: fx.GraphModule,
    inputs: list[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    watch: Callable[[PipelineRunner], object] | None = None,
) -> Callable[..., Any]:
    """`watch` is given the runner before it starts, so that it can observe the stages."""
    if options:  # Dynamo tells backends apart by this dict, which the caller may change and pass again
        guard_condition(functools.partial(operator.eq, options, dict(options)), "the options are unchanged")
    try:
        runner = PipelineRunner(Options.parse(options), dumping_if_asked)
        if watch:
            watch(runner)
        run = runner.compile(module, inputs, mode)
        publish(runner.result.report(), runner.report_key)
        return run
    except Exception as error:
        peers = [] if (options or {}).get("checks") is False else groups_that_may_wait(module)
        # Dynamo wraps what a backend raises, and may swallow it. Raised on the call, it arrives as it is.
        if mistake := _mistake_behind(error):
            return refusing(peers, mistake)
        if not peers or dynamo_recovers_from(error):
            raise
        return failing(peers, error)


def dumping_if_asked(
    runner: PipelineRunner, module: fx.GraphModule
) -> contextlib.AbstractContextManager[None]:
    if runner.options.dump is None:
        return contextlib.nullcontext()
    from .tools.dump import dumping

    return dumping(runner, module, runner.options.dump)


def _mistake_behind(error: BaseException | None) -> str | None:
    while error is not None:
        if message := str(error) if isinstance(error, ShardingError) else missing_tool(error):
            return message
        error = getattr(error, "inner_exception", None) or error.__cause__
    return None
