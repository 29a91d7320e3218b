"""An annotation's text holds all of it, so that another process can read it."""

import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpcompile import ShardingError
from tpcompile.api.roles import Roles
from tpcompile.runtime.annotation import (
    Annotation,
    AxisShard,
    annotation_of,
    is_refusal,
    parse,
    refusal,
    text_of,
)
from tpcompile.runtime.collectives import Group, indices_in
from tpcompile.runtime.mesh import MeshAxis


def axis(ranks, index=0, group="0", name="tp"):
    return MeshAxis(name, tuple(ranks), index, Group(group, indices_in(ranks, sorted(ranks))), "cpu")


@given(st.lists(st.integers(0, 12), min_size=1, unique=True), st.text())
def test_any_annotation_survives_json_and_pickle(ranks, name):
    shards = AxisShard(0, 0), AxisShard(1, 2, 3, True)
    mesh = axis(ranks, len(ranks) - 1, name=name), axis([0, 20], group="1")
    roles = Roles(fully_shard=("dp", name), sequence_parallel=("tp",))
    for annotation in Annotation(mesh, shards, ((0, 5), (2, 6)), "cache", roles, (1,)), Annotation(mesh):
        assert parse(text_of(annotation)) == pickle.loads(pickle.dumps(annotation)) == annotation


def test_the_text_is_short_on_the_largest_mesh():
    annotation = Annotation((axis(range(2**20), 7),), (AxisShard(0, 1),), (), "weight")
    assert text_of(annotation) == (
        '{"kind":"weight","shards":[{"axis":0,"dim":1}],'
        '"mesh":[{"name":"tp","ranks":"0:1048576","index":7,"group":"0","device":"cpu"}]}'
    )


def test_a_refusal_raises_when_it_is_read():
    text = refusal(ShardingError('No axis is named "pt".'))
    assert is_refusal(text) and not is_refusal(text_of(Annotation((axis([0, 1]),))))
    with pytest.raises(ShardingError, match=r'^No axis is named "pt"\.$'):
        annotation_of(text)


RANK_1_OF_4 = """
import sys

import pytest

from tpcompile import ShardingError
from tpcompile.compat import join_fake_world
from tpcompile.runtime.annotation import annotation_of


def refused(text):
    with pytest.raises(ShardingError, match="made in another process"):
        annotation_of(text)


own, *foreign = sys.argv[1:]
refused(own)  # there is no process group yet
join_fake_world(1, 4)
assert annotation_of(own).indices(0) == ((2, 4),)
for text in foreign:
    refused(text)
"""


def test_only_the_same_rank_of_a_like_job_may_use_a_text():
    axes = axis(range(4), 1), axis(range(4), 0), axis(range(2), 1), axis(range(4), 1, group="9")
    texts = [text_of(Annotation((each,), (AxisShard(0, 0),), ((0, 8),))) for each in axes]
    command = [sys.executable, "-c", RANK_1_OF_4, *texts, "weight: tp on dim 0 #0123456789abcdef"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
