"""Collectives inside kernels, over memory that all ranks of a host map."""

# ruff: noqa: F401

from .ops import (
    all_gather_gemm,
    all_gather_gemm_declines,
    all_reduce,
    all_reduce_declines,
    all_reduce_norm,
    all_reduce_norm_declines,
    gemm_reduce_scatter,
    gemm_reduce_scatter_declines,
    reduce_scatter,
    reduce_scatter_declines,
    retire,
)
from .peers import Link, MissingRankError, Peers, register_group, unregister_group
from .protocol import all_reduce_buffer_bytes, rows_buffer_bytes
from .reference import (
    all_gather_gemm_reference,
    all_reduce_norm_reference,
    all_reduce_reference,
    gemm_reduce_scatter_reference,
    reduce_scatter_reference,
)
