"""A node's data, and what `replace_node` carries along."""

import pytest
import torch
from torch import fx

from tpcompile.compiler.ir.node import NodeInfo, info, replace_node, set_info
from tpcompile.layout import Layout


def negated_twice():
    graph = fx.Graph()
    old = graph.call_function(torch.neg, (graph.placeholder("x"),))
    reader = graph.call_function(torch.neg, (old,))
    return graph, old, reader, graph.output((old, reader))


def test_a_field_that_is_not_declared_is_refused():
    with pytest.raises((TypeError, ValueError), match="colour"):
        set_info(negated_twice()[1], colour="red")


def test_a_copy_of_a_node_does_not_change_with_it():
    graph, old, *_ = negated_twice()
    set_info(old, part=1)
    copy = graph.node_copy(old)
    set_info(old, part=2)
    assert (info(copy).part, info(old).part) == (1, 2)


def test_a_replacement_takes_the_users_and_the_facts_about_the_value():
    graph, old, reader, output = negated_twice()
    layout = Layout.of((4,))
    set_info(old, shard_of=layout, labels=frozenset("a"), shares_memory=True, is_pinned=True, merged_count=3)
    with graph.inserting_after(old):
        new = graph.call_function(torch.clone, (old,))
    set_info(new, labels=frozenset("b"))
    replace_node(old, new)
    assert (list(old.users), list(new.users)) == ([new], [reader, output])
    assert info(new) == NodeInfo(shard_of=layout, labels=frozenset("ab"), shares_memory=True)


def test_a_replacement_for_some_users_leaves_the_others():
    _, old, reader, output = negated_twice()
    replace_node(old, old.args[0], [reader])
    assert list(old.users) == [output]
