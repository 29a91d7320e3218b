"""A `torch.compile` backend that shards an unedited model. Only the names in `__all__` are public."""

from . import requirements as _requirements

with _requirements.naming_versions():
    _requirements.check_torch()

    from .api.marks import mark_sharding, shard
    from .api.parallelize import infer_plan, parallelize, plan_of
    from .api.plan import Plan
    from .api.report import Report, reports
    from .errors import ShardingError
    from .integrations import xla as _xla  # noqa: F401  # registers torch.ops.tpcompile.dynamo_mark_sharding
    from .model.parameter.storing import load_shard as _load_shard  # noqa: F401  # saved shards name it
    from .model.state.materialize import materialize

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
