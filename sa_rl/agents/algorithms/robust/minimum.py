"""A tournament tree, which maintains the minimum of an array under single-element updates.

One array holds the leaves first and the root last. Each inner node is the minimum of a group of 16
nodes. An update propagates only while it changes the minimum of its group, which is rarely for more
than one level, so its typical cost does not depend on the number of leaves.
"""

from typing import NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Bools, Floats

_FAN_OUT = 16


@declare_stored_keys(nodes="nodes")
class TournamentTree(NamedTuple):
    nodes: Floats
    n_leaves: int


def create_tournament_tree(is_active: Bools) -> TournamentTree:
    """Return a tree with leaves of 0 where `is_active`, else inf. Call `rebuild_tree` next."""
    n_groups = max(1, -(-(len(is_active) - 1) // (_FAN_OUT - 1)))
    nodes = np.full(_FAN_OUT * n_groups + 1, np.inf)
    nodes[np.flatnonzero(is_active)] = 0.0
    return TournamentTree(nodes, len(nodes) - n_groups)


@kernel
def get_root_index(tree: TournamentTree) -> int:
    """Return the index of the node that holds the minimum of all leaves."""
    return len(tree.nodes) - 1


@kernel
def _find_minimum_of_four(nodes: Floats, start: int) -> float:
    left = min(nodes[np.uint64(start)], nodes[np.uint64(start + 1)])
    return min(left, min(nodes[np.uint64(start + 2)], nodes[np.uint64(start + 3)]))


@kernel
def _find_group_minimum(nodes: Floats, group: int) -> float:
    """Return the minimum of `group`. Pairwise comparisons shorten the dependency chain."""
    start = _FAN_OUT * group
    left = min(_find_minimum_of_four(nodes, start), _find_minimum_of_four(nodes, start + 4))
    return min(
        left, min(_find_minimum_of_four(nodes, start + 8), _find_minimum_of_four(nodes, start + 12))
    )


@kernel
def rebuild_tree(tree: TournamentTree) -> None:
    """Recompute every inner node of `tree`, after its leaves have been written directly."""
    nodes, n_leaves = tree
    for group in range(len(nodes) - n_leaves):
        nodes[n_leaves + group] = _find_group_minimum(nodes, group)


@kernel
def set_leaf(tree: TournamentTree, leaf: int, new_value: float) -> None:
    """Set `leaf` to `new_value` and update its ancestors."""
    nodes, n_leaves = tree
    node = leaf
    while node != get_root_index(tree):
        old_value, group = nodes[np.uint64(node)], node // _FAN_OUT
        nodes[np.uint64(node)] = new_value
        node = n_leaves + group
        group_minimum = nodes[np.uint64(node)]
        if old_value > group_minimum and new_value >= group_minimum:
            return
        if new_value > group_minimum:
            new_value = _find_group_minimum(nodes, group)
        if new_value == group_minimum:
            return
    nodes[np.uint64(node)] = new_value
