"""A `torch.compile` backend that shards an unedited model. Only the names in `__all__` are public."""

from . import requirements as _requirements

with _requirements.naming_versions():
    _requirements.check_torch()

    from .errors import ShardingError
    from .frontend import xla as _xla  # noqa: F401  # registers torch.ops.tpcompile.dynamo_mark_sharding
    from .frontend.marks import mark_sharding, shard
    from .frontend.parallelize import infer_plan, parallelize, plan_of
    from .frontend.plan import Plan
    from .frontend.state.materialize import materialize
    from .frontend.tensor.storing import load_shard as _load_shard  # noqa: F401  # saved shards name it
    from .report import Report, reports

__all__ = [
    "Plan",
    "Report",
    "ShardingError",
    "infer_plan",
    "mark_sharding",
    "materialize",
    "parallelize",
    "plan_of",
    "reports",
    "shard",
]
