"""Gives PyTorch's functions on nested containers a public name."""

from torch.utils import _pytree

TreeSpec = _pytree.TreeSpec
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map, tree_map_only = _pytree.tree_leaves, _pytree.tree_map, _pytree.tree_map_only
treespec_dumps, treespec_loads = _pytree.treespec_dumps, _pytree.treespec_loads
