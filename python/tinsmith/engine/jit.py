"""TinyJit. The C library captures and replays; this tells it what the function depends on in Python."""

from __future__ import annotations

import functools
import threading
import warnings

from .. import _core
from ..context import JIT, ContextVar, Option
from .arguments import TENSOR, Reference, StandIns, fill, outline, result_form

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..tensor import Tensor
    from .guards import Variant

JitError = _core.StateError

MAX_KEYS = 256  # well above what the library keeps plans for
MAX_VARIANTS = 32  # for one key
MISSES_BEFORE_WARNING = 16
NOT_REPLAYABLE = -1  # as a tag


@functools.lru_cache(maxsize=64)
def python_settings(changes: int, thread: int) -> Any:
    """The settings that the library does not know, and the objects in them. The arguments make the cache look again."""
    settings = [each for each in list(ContextVar._cache.values()) if not isinstance(each, Option) and each.changed]
    objects: list[Any] = []
    return outline([(each.key, each.value) for each in settings], objects, objects), objects


class TinyJit:
    """Wraps a function of tensors so that, from the third call with like arguments, its kernels replay without Python.

    Results are realized. If Python state that the function reads has changed, it is recorded again.
    """

    constant_results: tuple[type, ...] = (type(None),)  # what may be returned besides tensors

    def __new__(cls, fxn: Callable[..., Any] | None = None, **options: Any) -> Any:
        return super().__new__(cls) if fxn is not None else functools.partial(cls, **options)

    def __init__(self, fxn: Callable[..., Any] | None = None, *, prune: bool = False) -> None:
        assert fxn is not None
        functools.update_wrapper(self, fxn, updated=())
        self.fxn = fxn
        self.prune = prune
        self._jit = _core.jit_new()
        self._lock = threading.Lock()
        self.reset()

    def reset(self) -> None:
        """Forgets all that was captured."""
        from .reach import Experience  # which is slow to import

        _core.jit_reset(self._jit)
        self.cnt = 0
        self._variants: dict[Any, tuple[Variant, ...]] = {}  # by key, the newest first
        self._latest: tuple[Any, Variant | None] = None, None  # of any key, after the places of its roots
        self._experience = Experience()
        self._changed_arguments: set[int | str] = set()  # lists and dicts, by position or name
        self._misses = 0  # in a row
        self._runs_with_sources = 0

    @property
    def captured(self) -> TinyJit | None:
        """None until the second call, and with JIT=0."""
        return self if self.cnt >= 2 and JIT else None

    def free_intermediates(self) -> None:
        """Returns cached memory to the devices. What a replay needs stays."""
        _core.device_trim()

    @property
    def replays(self) -> int:
        """How many calls did not run the function."""
        return _core.jit_replays(self._jit)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _core.jit_is_bypassed():
            return self._call_plainly(args, kwargs)
        kwargs = dict(sorted(kwargs.items())) if kwargs else kwargs
        if self._changed_arguments:
            args = tuple(self._by_reference(*each) for each in enumerate(args))
            kwargs = {name: self._by_reference(name, value) for name, value in kwargs.items()}
        tensors: list[Any] = []
        roots = [self.fxn]
        outlines = outline(args, tensors, roots), outline(kwargs, tensors, roots) if kwargs else None
        settings, objects = python_settings(ContextVar.changes, threading.get_ident())
        key = outlines, settings
        roots += objects

        for variant in self._variants.get(key, ()):
            if (values := _core.check_guards(variant.packed, roots)) is not None:
                self._misses = 0
                break
        else:
            variant, values = self._add_variant(key, roots, args, kwargs)
        for number in variant.inputs:
            tensors.append(values[number])

        forms: list[Any] = []
        run = functools.partial(self._run, variant, values, args, kwargs, forms)
        results, tag = _core.jit_call(self._jit, tensors, run, variant.key, variant.number, len(variant.inputs))
        self.cnt += 1
        form, writes = (forms[0], None) if forms else variant.outcomes[tag]
        if form is TENSOR and not writes:
            return results[0]
        remaining = iter(results)
        result = fill(form, remaining)
        if writes:
            variant.write(writes, values, remaining)
        return result

    def _by_reference(self, argument: int | str, value: Any) -> Any:
        is_changed = argument in self._changed_arguments and isinstance(value, tuple | list | dict)
        return Reference(value) if is_changed else value

    def _call_plainly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forms = []

        def run() -> tuple[list[Tensor], int]:
            results: list[Tensor] = []
            forms.append(result_form(self.fxn(*args, **kwargs), results, self.constant_results))
            return results, NOT_REPLAYABLE

        results, _ = _core.jit_call(self._jit, (), run, 0, 0, 0)
        self.cnt += 1
        return fill(forms[0], iter(results))

    def _add_variant(
        self, key: Any, roots: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Variant, list[Any]]:
        from .guards import Variant
        from .reach import Walk

        others = self._variants.get(key, ())
        self._misses += bool(others)
        if others and self._misses == MISSES_BEFORE_WARNING:
            place = others[0].first_failure(roots)
            message = f"a JIT function never replays, because {place} changes in every call; keep it in a Tensor"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

        given = [*enumerate(args), *kwargs.items()]
        arguments = {name: value.value if isinstance(value, Reference) else value for name, value in given}
        # A walk is slow, and a number or a shape in the key has no part in it.
        binding = (
            len(roots),
            [(name, i) for name, value in arguments.items() for i, root in enumerate(roots) if value is root],
        )
        latest_binding, variant = self._latest
        if variant and binding == latest_binding and (values := _core.check_guards(variant.packed, roots)):
            variant = variant.copy()
        else:
            walk = Walk(roots, arguments, self._experience)
            variant, values = Variant(walk), walk.values
        # Other objects may have state to create, so they get a first call of their own.
        variant.key = hash((key, *map(id, roots)))
        with self._lock:
            self._latest = binding, variant
            self._variants[key] = (variant, *self._variants.get(key, ())[: MAX_VARIANTS - 1])
            if len(self._variants) > MAX_KEYS:
                del self._variants[next(iter(self._variants))]
        return variant, values

    def _run(
        self,
        variant: Variant,
        values: list[Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        forms: list[Any],
        *handles: Tensor,
    ) -> tuple[list[Tensor], int]:
        """Runs the function. Returns the tensors that it gave or left behind, and the tag of their outcome."""
        stand_ins = StandIns(iter(handles))
        positional = [stand_ins.make(*each) for each in enumerate(args)]
        named = {name: stand_ins.make(name, value) for name, value in kwargs.items()}
        call = functools.partial(self.fxn, *positional, **named)
        is_recorded = _core.jit_is_recording()  # watching is slow, and no other run is replayed
        try:
            result, source = variant.sources.watch(call) if is_recorded else (call(), None)
        finally:
            changed = stand_ins.pass_changes_back()
            self._changed_arguments |= changed
        results: list[Tensor] = []
        forms.append(result_form(result, results, self.constant_results))
        writes = variant.find_writes(values, results)
        self._runs_with_sources += bool(source)
        if source and self._runs_with_sources == MISSES_BEFORE_WARNING:
            message = f"a JIT function never replays, because it reads {source}; do that outside it"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if writes is None or changed or source:
            return results, NOT_REPLAYABLE
        self._experience.varying.update(variant.guards[number].place for number, _ in writes)
        if not is_recorded:
            return results, NOT_REPLAYABLE
        tag = abs(hash(repr((forms[0], writes)))) >> 1
        variant.outcomes[tag] = forms[0], writes  # before any thread can replay with it
        return results, tag

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        from .by_value import by_value  # which is slow to import

        return TinyJit, (by_value(self.fxn, {}),)

    def __deepcopy__(self, memo: dict[int, Any]) -> TinyJit:
        import copy

        return TinyJit(copy.deepcopy(self.fxn, memo))

    def __copy__(self) -> TinyJit:
        return TinyJit(self.fxn)
