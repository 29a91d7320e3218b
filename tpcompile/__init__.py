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
    from .model import migration as _migration  # noqa: F401  # lets earlier pickles load
    from .model.distribute import shard_loaded_tensors as _before_loading  # noqa: F401
    from .model.modules import load_module as _load_module  # noqa: F401
    from .model.parameter.storing import load_shard as _load_shard  # noqa: F401
    from .model.state.materialize import materialize
    from .model.state.uninitialized import UninitializedBuffer as _UninitializedBuffer  # noqa: F401
    from .model.state.uninitialized import note_uninitialized as _after_loading  # noqa: F401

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

# Pickles name these as `tpcompile.NAME`, so that stored files load wherever the code moves. Never rename one.
_HOOKS = ("_before_loading", "_after_loading")
for _name in ("Plan", "_load_shard", "_load_module", "_UninitializedBuffer", *_HOOKS):
    globals()[_name].__module__, globals()[_name].__qualname__ = __name__, _name
