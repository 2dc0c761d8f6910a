"""Plans for a cluster's groups of nodes, from their description alone: a group may have no node until it is needed."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from baton.config import ClusterConfig, GroupConfig
from baton.errors import NoRoom, StartError
from baton.placement.assignment import assign_memory
from baton.placement.devices import Placement
from baton.placement.machine import Machine
from baton.stages.memory import GB

# A replica finds out its node's cores, and Ray gives it the node's memory. Float32 is right for every CPU.
ANY_NODE = Machine((), cores=1024, memory=(1 << 20) * GB, has_bfloat16=False, is_own=False)


def group_for(cluster: ClusterConfig, model: str, stage: str) -> str:
    if not (group := cluster.group_of(f"{model}/{stage}", stage)):
        raise StartError(f"No group of the cluster has the {stage} stage. Add {stage} or {model}/{stage} to one")
    return group


def node_of(group: GroupConfig) -> Machine:
    return ANY_NODE.with_gpus(group.gpus)


def assign_in_group(placements: Sequence[Placement], node: Machine, by_force: bool) -> list[Placement]:
    """Puts one replica of each stage on as few nodes as hold them. Further ones take the same shares of more nodes."""
    singles = [replace(one, replicas=1, most_per_node=len(node.gpus) or None) for one in placements]
    for one in singles:
        assign_memory([one], node, by_force)  # raises if a replica would have to span nodes
    needed = sum(one.workers for one in singles if one.spec.device == "cuda")
    most = math.ceil(needed / max(1, len(node.gpus)))
    for count in range(1, most):
        with suppress(NoRoom):
            return assign_memory(singles, node.holding(node.gpus * count))
    return assign_memory(singles, node.holding(node.gpus * most), by_force)
