"""PyTorch's default random generators. Ranks that run one model keep them in the first rank's state."""

import zlib

import torch


def _generators(device_type: str) -> list[torch.Generator]:
    if device_type == "cpu":
        return [torch.default_generator]
    module = torch.get_device_module(device_type)
    return [torch.default_generator, module.default_generators[module.current_device()]]


def generator_digest(device_type: str) -> int:
    digest = 0
    for generator in _generators(device_type):
        digest = zlib.crc32(generator.get_state().numpy().data, digest)
    return digest


def generator_states(device_type: str) -> list[str]:
    return [generator.get_state().numpy().tobytes().hex() for generator in _generators(device_type)]


def set_generator_states(device_type: str, states: list[str]) -> None:
    for generator, state in zip(_generators(device_type), states, strict=True):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
