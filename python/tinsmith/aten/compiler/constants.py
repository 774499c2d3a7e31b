"""Which of a model's frozen weights have not changed, so that an executable may keep its work on them.

A version counter is not enough, since a write through `.data`, NumPy or DLPack moves none. But each of those must first
ask the storage for a writable address, and a copy-on-write storage ceases to be one when it is asked. So a weight's
storage is made copy-on-write, with no other owner, which never costs a copy. It is trusted while it stays so, provided
that nothing had a way into its memory at the start.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _core
from ...dtype import dtypes
from .traced import device_name

MAX_MODELS = 128  # sets of weights that one graph runs with, such as the layers of a model
LONGEST_WAIT = 1024  # calls, before a weight that keeps changing is tried again
NEVER = 1 << 62
PAYING_LIFE = 4  # calls that make up for the setup

is_untouched = torch._C._is_cow_tensor
start_of = torch._C._data_address  # of the storage. Unlike data_ptr, it asks only to read
offset_of, width_of = torch._C.TensorBase.storage_offset, torch._C.TensorBase.element_size
version_of = operator.attrgetter("_version")


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


def is_private(tensor: torch.Tensor) -> bool:
    """Whether its memory is PyTorch's own, and no view, array or capsule leads there."""
    storage = tensor.untyped_storage()
    is_whole = storage.nbytes() == tensor.nbytes > 0 and start_of(tensor) % 16 == 0
    is_alone = tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2
    return is_whole and is_alone and storage.resizable() and (tensor.is_cuda or not storage.is_shared())


def any_cuda_graph() -> bool:
    """A replay writes to the addresses that were captured, and asks no storage."""
    return any(type(each) is torch.cuda.CUDAGraph for each in gc.get_referrers(torch.cuda.CUDAGraph))


class Watch:
    """A storage between two changes. All graphs that read it share this, and so what is kept of their work."""

    by_start: weakref.WeakValueDictionary[int, Watch] = weakref.WeakValueDictionary()

    def __init__(self, tensor: torch.Tensor) -> None:
        torch._lazy_clone(tensor.detach())
        self.state = Watch.state_of(tensor)
        self.memory: Any = _core.from_memory(
            start_of(tensor), (tensor.nbytes,), dtypes.uint8, device_name(tensor.device), False, None
        )
        self.users: weakref.WeakSet[Weights] = weakref.WeakSet()
        storage, end = tensor.untyped_storage(), weakref.WeakMethod(self.end)
        self.storage = weakref.ref(storage, lambda _: (method := end()) and method())
        Watch.by_start[start_of(tensor)] = self

    @staticmethod
    def state_of(tensor: torch.Tensor) -> tuple[Any, ...]:
        version = None if tensor.is_inference() else tensor._version
        return is_untouched(tensor), tensor.untyped_storage()._cdata, version

    @staticmethod
    def of(tensor: torch.Tensor) -> Watch | None:
        """The one that still holds for `tensor`."""
        watch = Watch.by_start.get(start_of(tensor))
        if watch and watch.state != Watch.state_of(tensor):
            watch.end()
        return watch if watch and watch.memory is not None else None

    def end(self) -> None:
        self.memory = None
        for weights in self.users:
            weights.bound, weights.review_at = None, 0


class Weights:
    """One set of weights that a graph runs with. Positions count among the operands of its pass."""

    def __init__(self, candidates: dict[int, int]) -> None:
        self.slots = candidates
        self.calls, self.review_at = 0, 2
        self.watches: dict[int, tuple[Watch, int]] = {}  # each with the call at which it began
        self.waits = dict.fromkeys(candidates, 1)
        self.retry_at = dict.fromkeys(candidates, 0)
        self.bound: Any = None

    def executable_for(self, executable: Any, tensors: Sequence[torch.Tensor]) -> Any:
        self.calls += 1
        if self.calls >= self.review_at or (self.bound and not self.is_unchanged(tensors)):
            self.review(executable, tensors)
        return self.bound or executable

    def is_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        try:
            versions = list(map(version_of, self.pick_counted(tensors)))
        except RuntimeError:  # an inference tensor has taken the place of one
            return False
        return versions == self.versions and all(map(is_untouched, self.pick_watched(tensors)))

    def put_off(self, position: int) -> None:
        self.waits[position] = min(4 * self.waits[position], LONGEST_WAIT)
        self.retry_at[position] = self.calls + self.waits[position]

    def review(self, executable: Any, tensors: Sequence[torch.Tensor]) -> None:
        self.bound = None
        for position, (watch, since) in list(self.watches.items()):
            if Watch.of(tensors[position]) is not watch:
                del self.watches[position]
                if self.calls - since < PAYING_LIFE:
                    self.put_off(position)
                else:
                    self.waits[position] = 1

        due = [i for i in self.slots if i not in self.watches and self.retry_at[i] <= self.calls]
        if (
            any(tensors[i].is_cuda and not Watch.of(tensors[i]) and is_private(tensors[i]) for i in due)
            and any_cuda_graph()
        ):
            self.retry_at |= dict.fromkeys(due, NEVER)
            due = []
        for position in due:
            if found := Watch.of(tensors[position]) or begin_watch(tensors[position]):
                found.users.add(self)
                self.watches[position] = found, self.calls
            else:
                self.put_off(position)

        counted = [i for i in self.watches if not tensors[i].is_inference()]
        self.pick_watched, self.pick_counted = picker(list(self.watches)), picker(counted)
        self.versions = [tensors[i]._version for i in counted]
        self.review_at = min((at for i, at in self.retry_at.items() if i not in self.watches), default=NEVER)
        if self.watches:
            memories = [watch.memory for watch, _ in self.watches.values()]
            self.bound = _core.executable_bind(executable, [self.slots[i] for i in self.watches], memories)


def begin_watch(tensor: torch.Tensor) -> Watch | None:
    try:
        return Watch(tensor) if is_private(tensor) else None
    except RuntimeError:  # its allocator knows no copy-on-write
        return None


class Constants:
    """Binds an executable to those of its `candidates`, a slot for each position, that are constant."""

    def __init__(self, executable: Any, candidates: dict[int, int]) -> None:
        self.executable, self.pick_weights = executable, picker(list(candidates))
        self.consider(candidates)

    def consider(self, candidates: dict[int, int]) -> None:
        self.candidates, self.pick = candidates, picker(list(candidates))
        self.models: dict[tuple[int, ...], Weights] = {}

    def addresses(self, tensors: Sequence[torch.Tensor]) -> Iterator[int]:
        """Of all the candidates, found without touching them."""
        weights = self.pick_weights(tensors)
        offsets = map(operator.mul, map(offset_of, weights), map(width_of, weights))
        return map(operator.add, map(start_of, weights), offsets)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        starts = tuple(map(start_of, self.pick(tensors)))
        if weights := self.models.get(starts):
            return weights.executable_for(self.executable, tensors)
        if len(self.models) < MAX_MODELS:
            self.models.setdefault(starts, Weights(self.candidates)).calls += 1
        else:  # some are new tensors in each call
            pairs = zip(self.candidates.items(), starts, next(reversed(self.models)))
            self.consider(dict(candidate for candidate, start, earlier in pairs if start == earlier))
        return self.executable
