"""Calls that PyTorch's CPU refuses for their data: a function, good arguments, bad ones, and words of our error."""

import math

import torch
import torch.nn.functional as F


def table(like):
    return torch.arange(15.0, device=like.device).reshape(5, 3)


POSITIONS = ([1, 4, 0], [1, 5, 0], "index 5 is out of bounds for an axis of size 5")
NEGATIVE = ([1, 4, 0], [1, -1, 0], "index -1 is out of bounds")
DIVISORS = ([2, -3], [2, 0], "ZeroDivisionError")

CASES = {
    "embedding": (lambda i: F.embedding(i, table(i)), *NEGATIVE),
    "subscript": (lambda i: table(i)[i], *POSITIONS),
    "index_select": (lambda i: table(i).index_select(0, i), *NEGATIVE),
    "gather": (lambda i: table(i).gather(0, i[None]), *POSITIONS),
    "index_put": (lambda i: table(i).index_put((i,), table(i)[0]), *POSITIONS),
    "index_add": (lambda i: table(i).index_add(0, i, table(i)[:3]), *POSITIONS),
    "embedding_bag": (lambda i: F.embedding_bag(i[None], table(i), padding_idx=0, mode="max"), *POSITIONS),
    "cross_entropy": (lambda i: F.cross_entropy(table(i).T, i, table(i)[:, 1]), [1, -100, 0], *POSITIONS[1:]),
    "one_hot": (lambda i: F.one_hot(i, 5), [1, 4], [1, 5], "(?i)class|index 5"),
    "floor_divide": (lambda n: 7 // n, *DIVISORS),
    "remainder": (lambda n: (n + 7) % n, *DIVISORS),
    "fmod": (lambda n: (n + 7).fmod(n), *DIVISORS),
    "div": (lambda n: (n + 7).div(n, rounding_mode="trunc"), *DIVISORS),
    "multinomial": (lambda p: p.multinomial(1), [0.0, 1.0], [math.nan, 1.0], "finite and at least 0"),
    "multinomial of zeros": (lambda p: p.multinomial(2, True), [0.0, 1.0], [0.0, 0.0], "cannot all be 0"),
    "bernoulli": (torch.bernoulli, [0.0, 1.0], [-0.5, 1.0], r"between 0 and 1 \(got -0.5\)"),
    "normal": (lambda std: torch.normal(std + 2, std), [0.0, 0.0], [-0.5, 1.0], r"at least 0 \(got -0.5\)"),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, p * 0), [0.5, 0.0], [1.5, 0.0], "between 0 and 1"),
    "a target": (lambda p: F.binary_cross_entropy(p * 0 + 0.5, p), [0.5, 0.0], [1.5, 0.0], "between 0 and 1"),
    "index_fill": (lambda i: table(i).T.index_fill(1, i, 7), [1, -1, 0], *POSITIONS[1:]),
}
