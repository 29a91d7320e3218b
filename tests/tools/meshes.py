"""The mesh of a scenario, on the ranks of a test."""

from torch.distributed.device_mesh import init_device_mesh

from tests.support.checks import device_type


def mesh_of(scenario):
    return init_device_mesh(device_type(), tuple(scenario.mesh.values()), mesh_dim_names=tuple(scenario.mesh))
