"""PyTorch's default random generators. Ranks that run one model keep them in the first rank's state."""

import torch

from .fingerprints import checksum_of_memory


def _generators(device_type: str) -> list[torch.Generator]:
    if device_type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device_type)
    return [torch.default_generator, module.default_generators[module.current_device()]]


def generator_digest(device_type: str) -> int:
    digest = checksum_of_memory(torch.default_generator.get_state())
    if device_type == "cpu":
        return digest
    generator = _generators(device_type)[1]
    return hash((digest, generator.initial_seed(), generator.get_offset()))


def generator_states(device_type: str) -> list[str]:
    return [generator.get_state().numpy().tobytes().hex() for generator in _generators(device_type)]


def set_generator_states(device_type: str, states: list[str]) -> None:
    for generator, state in zip(_generators(device_type), states, strict=True):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
