"""Attention as one op, forward and backward, whose score is an expression.

PyTorch picks among kernels of its own for each device, each with other saved values, or else spells attention out with
a T x T buffer. The device and the compile backend call the op `tinsmith::attention` in their place.

    score.py        the expression, as a list of pointwise ATen ops
    ops.py          the op, its backward op, and their gradient
    dot_product.py  scaled_dot_product_attention by way of the op
    graph.py        what the nodes of Dynamo's graphs do
    fusion.py       finds attention in such a graph, with spelled.py and flex.py
    terms.py        its masks and biases there
    operands.py     its other operands, and its result
"""

from .dot_product import attend, attention_or
from .fusion import fuse_attention

__all__ = ["attend", "attention_or", "fuse_attention"]
