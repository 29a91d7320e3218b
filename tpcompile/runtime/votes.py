"""Lets ranks that are compiling settle a question together, although one may be compiling alone.

It uses only the group's store. A rank waits a limited time, and the first answer written holds for all.
"""

import time

import torch.distributed as dist

PATIENCE = 120.0  # seconds by which ranks that compile one graph may drift apart
_POLL_SECONDS = 0.02


def unanimous(group: dist.ProcessGroup, question: str, vote: bool, if_alone: bool = False) -> bool:
    """Whether all ranks of `group` vote yes. If one does not vote in time, the answer is `if_alone`.

    A question that was settled before keeps its answer.
    """
    store = dist.PrefixStore(f"tpcompile/votes/{question}", group.get_group_store())
    voters, deadline = [f"rank {rank}" for rank in range(group.size())], time.monotonic() + PATIENCE
    if vote:
        store.set(voters[group.rank()], "yes")
        while not (store.check(["answer"]) or store.check(voters)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        vote = store.check(voters) or if_alone
    return store.compare_set("answer", "", str(vote)) == b"True"
