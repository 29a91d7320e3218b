"""A compile cache holds layouts that another process made, in which names had other hashes."""

import os
import pickle
import subprocess
import sys

import sympy

from tests.support import ROOT
from tpcompile.layout import Axis, Layout, Split, plan_reshard
from tpcompile.rules import Rule
from tpcompile.rules.rule import Dim, Port


def values():
    dp, tp, length = Axis("dp", 2), Axis("tp", 3), sympy.Symbol("s0", integer=True, positive=True)
    shape = (4 * length, 7)
    tokens, features = Split.chunked(0, length, [tp]), Split.chunked(1, 7, [dp])
    source, target = Layout.of(shape, [features], partial=[tp]), Layout.of(shape, [tokens])
    ports = (Port(shape, (Dim((0,)), Dim((1,)))),)
    rule = Rule(shape, ports, ports, frozenset(), "sum", (), None, (), None, False, False)
    return [tp, tokens, source, target, target.local_shape({tp: 0}), rule, *plan_reshard(source, target)]


def test_values_from_another_process_are_the_same_keys():
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    script = f"import pickle, sys, {__name__} as t; sys.stdout.buffer.write(pickle.dumps(set(t.values())))"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"PYTHONHASHSEED": seed},
        capture_output=True,
        check=True,
    )
    assert pickle.loads(done.stdout) == set(values())
