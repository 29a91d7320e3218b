"""Every private torch name that tpcompile uses, so that a torch upgrade is checked in one place."""

# ruff: noqa: F401

from torch._dynamo.eval_frame import skip_code
from torch._functorch.compile_utils import fx_graph_cse
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.functions import FloorDiv, Max

from .compilers import compile_op_by_op, compile_with_inductor, inductor_wrapper_is_python
from .groups import default_store, join_fake_world, process_group_named, timeout_of
from .guards import merge_spec_guards, real_object, stand_for_local_tensor, with_local_tensors
from .modes import dynamo_traces_rnns, on_fake_tensors, on_real_tensors, without_subclass_overrides
from .ops import (
    ATTENTION_OPS,
    BOTTOM_RIGHT_CAUSAL_OPS,
    aten,
    aten_ops,
    collectives,
    is_only_composite,
    memory_of,
    own_buffers,
    own_parameters,
    prims,
    schema_of,
    tags_of,
    write_count,
)
from .patches import as_if_compiling
from .sizes import interpret_size
