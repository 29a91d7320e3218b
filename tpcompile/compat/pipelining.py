"""What `torch.distributed.pipelining` is doing."""

import sys
from types import FrameType

_PROBES = ("_forward_metadata_inference", "_backward_metadata_inference")  # torch 2.11 uses zeros instead


def is_probing_shapes() -> bool:
    """Whether a pipeline stage is being run on uninitialised tensors, to learn the shapes that it sends."""
    stage = getattr(sys.modules.get("torch.distributed.pipelining.stage"), "PipelineStage", None)
    if stage is None:
        return False
    probes = [getattr(stage, name).__code__ for name in _PROBES if hasattr(stage, name)]
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code not in probes:
        frame = frame.f_back
    return frame is not None
