"""Starts a command's ranks on this host."""

from collections.abc import Callable
from pathlib import Path

from tpcompile.errors import ShardingError
from tpcompile.tools.local_ranks import RankFailure, RankPlace, Result, run_on_ranks


def run_or_exit(
    function: Callable[[RankPlace], Result], ranks: int, device_type: str, within: Path | None = None
) -> Result:
    """The first rank's result. A failure or Ctrl-C ends the command, without this process's traceback."""
    try:
        return run_on_ranks(function, ranks, device_type, within)
    except (RankFailure, ShardingError) as failure:
        raise SystemExit(str(failure)) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
