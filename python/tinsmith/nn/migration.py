"""Checkpoints that hold a model's tensors under other names than `get_state_dict` gives."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

from ..tensor import Tensor

LISTED = re.compile(r"(?P<owner>|.*\.)(?P<list>\w+)\.(?P<position>\d+)")  # as in "optimizer.m.3"


def as_stored(
    targets: dict[str, Tensor], renamed: Mapping[str, Tensor | None], stored: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`targets` under the checkpoint's names. `renamed` adds some, and with None takes some away."""
    kept = {name: tensor for name, tensor in {**targets, **renamed}.items() if tensor is not None}
    lists = {name: match for name in kept if (match := LISTED.fullmatch(name))}
    params = [name for name, match in lists.items() if match["list"] == "params"]
    values = {id(tensor): stored.get(name) for name, tensor in kept.items() if name not in params}
    absent = {id(targets[name]) for name in renamed.keys() - kept.keys()} - values.keys()

    moves: dict[tuple[str, str], int | None] = {}
    for owner, names in itertools.groupby(params, lambda name: lists[name]["owner"]):
        wanted = {lists[name]["position"]: kept[name] for name in names}
        present = {position: values.get(id(x)) for position, x in wanted.items() if id(x) not in absent}
        if found := find_params(owner, present.values(), stored):
            moves |= {(owner, position): None for position in wanted}
            moves |= {(owner, position): there for position, there in zip(present, found)}

    def moved(name: str) -> str | None:
        match = lists.get(name)
        if not match or match["list"] == "buffers" or (place := match.group("owner", "position")) not in moves:
            return name
        return None if moves[place] is None else f"{match['owner']}{match['list']}.{moves[place]}"

    return {key: tensor for name, tensor in kept.items() if (key := moved(name))}


def find_params(optimizer: str, values: Iterable[Tensor | None], stored: Mapping[str, Tensor]) -> list[int] | None:
    """An optimizer's state goes by position. Its stored parameters are known by their values, and are in order."""
    keys = itertools.takewhile(stored.__contains__, (f"{optimizer}params.{i}" for i in itertools.count()))
    candidates = enumerate(keys)
    found = [next((i for i, key in candidates if is_same(stored[key], value)), -1) for value in values]
    return None if -1 in found else found


def is_same(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and a.shape == b.shape and bool((a == b).all().item())
