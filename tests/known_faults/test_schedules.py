"""Ranks whose shards differ run the same collectives."""

import pytest

from tests.support.checks import check_model
from tests.support.models import PLAN, Checkpointed
from tests.support.pool import extended, on_ranks


@pytest.mark.parametrize("sequence_parallel", [extended(False), True])
@on_ranks(2)
def test_checkpointing_over_unequal_shards(sequence_parallel):
    reference = Checkpointed(3, 1, hidden=33)
    check_model(reference, reference.inputs(length=7), PLAN, sequence_parallel=sequence_parallel)
