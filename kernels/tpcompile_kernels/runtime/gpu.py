from typing import Any

import torch

from tpcompile_kernels.runtime.target import Runner, Target


class Gpu(Runner):
    """Launches on the current stream of one CUDA device, whichever device is current."""

    def __init__(self, device: torch.device) -> None:
        properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks some fields
        self.device = device
        self.target = Target(
            capability=10 * properties.major + properties.minor,
            multiprocessors=properties.multi_processor_count,
            shared_memory=properties.shared_memory_per_block_optin,
            l2_cache=properties.L2_cache_size,
        )

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        with torch.cuda.device(self.device):
            # Encoding a descriptor needs a context, which a new autograd thread may not have yet.
            torch.cuda.set_device(self.device)
            kernel[(programs,)](**arguments)
