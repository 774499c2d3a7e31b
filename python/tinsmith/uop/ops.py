"""UOp, a read-only handle on a node of the graph. Symbolic integers are UOps."""

from __future__ import annotations

import enum
import functools
import numbers
import operator
import weakref

from .. import _core
from ..dtype import dtypes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

    from ..dtype import DTypeLike


def numbered(name: str, members: Sequence[str], **aliases: str) -> Any:
    codes = {member: code for code, member in enumerate(members)}
    return enum.IntEnum(name, codes | {alias: codes[member] for alias, member in aliases.items()})


# tinygrad's names for our ops, and three of its ops that are formulas here.
OP_ALIASES = {"CMPLT": "LT", "CMPNE": "NE", "CMPEQ": "EQ", "FDIV": "DIV", "FLOORMOD": "MOD", "CMOD": "FMOD"}
Ops = numbered("Ops", [*_core.op_names(), "RECIPROCAL", "CDIV", "MULACC"], **OP_ALIASES)
# tinygrad's kinds of loop. UOp.range takes one, and every kind runs in order.
AxisType = numbered("AxisType", "GLOBAL WARP LOCAL LOOP GROUP_REDUCE REDUCE UPCAST UNROLL THREAD".split())


class Buffer:
    """Stands for a storage. Two nodes are views of the same storage if they have the very same Buffer."""

    known: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()


UNBOUNDED = 2**31 - 1  # as TIN_UNBOUNDED


class NotOneNumberError(TypeError, ValueError):
    """A symbolic integer where Python needs a plain one."""


class KernelInfo:
    """The name of a custom kernel. tinygrad's tuning options are accepted and ignored."""

    def __init__(self, name: str = "custom", **_: Any) -> None:
        self.name = name


class UOp(_core.Handle):
    """A value in the graph, with the ops of a Tensor. `==` tells if two are the same node; `eq` compares values."""

    # Symbolic integers.

    @staticmethod
    def variable(
        name: str, min_val: int = 0, max_val: int = UNBOUNDED, dtype: DTypeLike | None = None, multiple_of: int = 1
    ) -> UOp:
        """A symbolic integer with inclusive bounds, or no upper one. It is a weak integer, whatever `dtype` says."""
        variable = as_node(_core.variable(name, min_val, max_val))
        variable.multiple_of = multiple_of
        return variable

    multiple_of = 1

    def bind(self, val: int) -> UOp:
        """This variable with a value."""
        if val % self.multiple_of:
            raise _core.BadValueError(f"bind: {val} is not a multiple of {self.multiple_of}")
        bound = as_node(_core.bind(self, val))
        bound.multiple_of = self.multiple_of
        return bound

    def unbind(self) -> tuple[UOp, int]:
        """This bound variable without its value, and the value."""
        return UOp.variable(self.expr, self.vmin, self.vmax, multiple_of=self.multiple_of), self.val

    @property
    def vmin(self) -> int:
        return _core.dim_lo(self)

    @property
    def vmax(self) -> int:
        return _core.dim_hi(self)

    @property
    def val(self) -> int:
        """The value of a symbolic integer whose variables are bound."""
        return _core.dim_value(self)

    @property
    def expr(self) -> str:
        """The name of a variable."""
        if self.op is not Ops.VARIABLE:
            raise _core.BadTypeError(f"expr: {self!r} is not a variable")
        return _core.node_name(self)

    def variables(self) -> list[UOp]:
        """The variables that this depends on, by name."""
        return sorted((node for node in self.toposort() if node.op is Ops.VARIABLE), key=lambda node: node.expr)

    def sym_infer(self, var_vals: Mapping[str, int]) -> int:
        """The value of this symbolic integer, given those of its variables by name."""
        if self.op is Ops.VARIABLE:
            return var_vals[self.expr]
        if self.op is Ops.CONST:
            return self.item()
        return self._arithmetic()[0](*(operand.sym_infer(var_vals) for operand in self.src))

    def render(self, simplify: bool = True) -> str:
        """This symbolic integer as a formula."""
        if self.op is Ops.VARIABLE:
            return self.expr
        if self.op is Ops.CONST:
            return str(self.item())
        return self._arithmetic()[1].format(*(operand.render() for operand in self.src))

    def _arithmetic(self) -> tuple[Callable[..., Any], str]:
        if self.op not in ARITHMETIC or self.dtype is not dtypes.weakint:
            raise _core.BadTypeError(f"{self!r} is not a symbolic integer")
        return ARITHMETIC[self.op]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.op is Ops.CONST and not self.ndim:
            return UOp.const, (self.dtype, self.item())
        if self.op is not Ops.VARIABLE:
            return self._arithmetic()[0], self.src
        try:
            return UOp.bind, self.unbind()
        except _core.StateError:  # it has no value
            return UOp.variable, (self.expr, self.vmin, self.vmax, None, self.multiple_of)

    def simplify(self) -> UOp:
        """This node: symbolic integers are simplified as they are built."""
        return self

    def ssimplify(self) -> UOp | int:
        """This symbolic integer, as a plain one if it has only one value."""
        return self.vmin if self.vmin == self.vmax else self

    def __index__(self) -> int:
        if self.vmin != self.vmax:
            if _core.jit_has_found_sizes():
                return int(self.cast(dtypes.int64).item())  # to compute this very node would make it no size
            raise NotOneNumberError(f"a symbolic integer from {self.vmin} to {self.vmax} is not one number; see `val`")
        return self.vmin

    def __float__(self) -> float:
        return float(self.item() if self.op is Ops.CONST else self.__index__())

    def __bool__(self) -> bool:
        if self.dtype in dtypes.weaks and dtypes.is_int(self.dtype):
            return bool(self.ne(0))
        if self.op is not Ops.CONST and not _core.jit_has_found_sizes():
            raise _core.BadValueError("this condition depends on a value that is known only when the kernels run")
        return bool(self.item())

    # The graph.

    @staticmethod
    def const(dtype: Any, value: Any = None) -> UOp:
        """A number, which is weak without a dtype. The two arguments may come in either order."""
        if isinstance(dtype, int | float):
            dtype, value = value, dtype
        return as_node(_core.from_number(value, dtype))

    @property
    def op(self) -> Any:
        return Ops[_core.node_op(self)]

    @property
    def src(self) -> tuple[UOp, ...]:
        """The operands. Those of a call are its body and then its arguments."""
        return tuple(map(as_node, _core.node_sources(self)))

    @property
    def body(self) -> UOp:
        """The graph that a call runs."""
        if self.op is not Ops.CALL:
            raise _core.BadTypeError(f"body: {self!r} is not a call")
        return self.src[0]

    @property
    def key(self) -> bytes:
        """Equal for graphs with the same ops, dtypes, shapes and constants."""
        return b"".join(half.to_bytes(8, "little") for half in _core.node_key(self))

    @property
    def buffer(self) -> Buffer:
        return Buffer.known.setdefault(_core.node_storage(self), Buffer())

    @property
    def axis(self) -> int | None:
        """The axis along which this is split among devices."""
        axis = _core.shard_axis(self)
        return None if axis < 0 else axis

    @property
    def base(self) -> UOp:
        """The node that this is a view of, or else this one."""
        node = self
        while Ops.RESHAPE <= node.op <= Ops.STRIDED or node.op is Ops.DETACH:
            node = node.src[0]
        return node

    @property
    def is_realized(self) -> bool:
        return self.base.op is Ops.BUFFER

    @property
    def realized(self) -> Buffer | None:
        """`buffer`, once it holds its values."""
        return self.buffer if self.is_realized else None

    def toposort(self, enter_calls: bool = True) -> dict[UOp, None]:
        """Every node that this one reaches, once, operands first."""
        return dict.fromkeys(map(as_node, _core.node_toposort(self, enter_calls)))

    def sink(*nodes: Any, arg: KernelInfo | None = None) -> Any:
        """A node with no value that reaches each of `nodes`. Of the statements of a custom kernel, that kernel."""
        if nodes and not isinstance(nodes[0], UOp):
            return nodes[0].sink(*nodes[1:], arg=arg)
        return as_node(_core.node_sink(nodes))

    def __eq__(self, other: object) -> bool:
        """A size that depends on values is a plain integer in any run but the JIT's, so it compares as one."""
        if isinstance(other, UOp):
            if _core.node_id(self) == _core.node_id(other):
                return True
            return _core.is_found_size(self) and _core.is_found_size(other) and int(self) == int(other)
        if not isinstance(other, numbers.Real):
            return NotImplemented
        if _core.is_found_size(self):
            return self.vmin <= float(other) <= self.vmax and int(self) == other
        return self.op is Ops.CONST and self.item() == other

    def __ne__(self, other: object) -> bool:
        same = self.__eq__(other)
        return same if same is NotImplemented else not same

    def __hash__(self) -> int:
        if _core.is_found_size(self):
            return hash(int(self))
        if "_hash" not in vars(self):  # a node's identity changes when it is computed
            self._hash = _core.node_id(self)
        return self._hash

    def __deepcopy__(self, memo: Any = None) -> UOp:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        name = _core.node_name(self) or ""
        return f"<UOp {self.op.name} {name}{name and ' '}{self.shape} {self.dtype.tin_name}>"

    @property
    def arg(self) -> Any:
        """The value of a constant, the name and bounds of a variable, and otherwise None."""
        if self.op is Ops.VARIABLE:
            return self.expr, self.vmin, self.vmax
        return self.item() if self.op is Ops.CONST else None

    @property
    def backward_slice(self) -> dict[UOp, None]:
        """`toposort` without this node."""
        return dict.fromkeys(list(self.toposort())[:-1])

    backward_slice_with_self = property(toposort)

    def op_in_backward_slice_with_self(self, *ops: Any) -> bool:
        return any(node.op in ops for node in self.toposort())

    @property
    def max_shape(self) -> tuple[int, ...]:
        """The shape, with each symbolic size at its upper bound."""
        return tuple(map(_core.dim_hi, self.shape))

    def max_numel(self) -> int:
        return _core.dim_hi(self.numel())

    # Arithmetic by name. Tensor has these too.

    def alu(self: Any, op: Any, *src: Any) -> Any:
        """The elementwise `op`, one of `Ops`, of this and the other operands."""
        if op is Ops.MULACC:
            return self * src[0] + src[1]
        if op is Ops.CDIV:
            return self.div(*src, rounding_mode="trunc")
        if op is Ops.FLOORDIV:
            return self.div(*src, rounding_mode="floor")
        if not (Ops.NEG <= op <= Ops.WHERE or op is Ops.RECIPROCAL):
            raise _core.BadValueError(f"alu: {Ops(op).name} is not an elementwise op")
        return getattr(self, ALU_METHODS.get(op.name, op.name.lower()))(*src)

    def ufix(self: Any, x: Any) -> Any:
        """`x` as an operand for this: a number becomes a weak constant."""
        if isinstance(x, _core.Handle):
            return x
        return as_node(_core.from_number(x)) if isinstance(self, UOp) else _core.from_number(x)

    def usum(self: Any, *others: Any) -> Any:
        return functools.reduce(operator.or_ if self.dtype is dtypes.bool else operator.add, others, self)

    def uprod(self: Any, *others: Any) -> Any:
        return functools.reduce(operator.and_ if self.dtype is dtypes.bool else operator.mul, others, self)

    # Writes.

    def store(self, value: Any) -> UOp:
        """A write to this view of a tensor. It happens once a Tensor wraps a node that comes `after` it."""
        return as_node(_core.node_store(self, value))

    def after(self, *stores: UOp) -> UOp:
        """This node once the writes are done."""
        for store in stores:
            self = as_node(_core.node_after(self, store))
        return self

    def assign(self, x: Any) -> UOp:
        return self.after(self.store(x))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise _core.BadTypeError("a UOp is read-only; use `store` and `after`")

    # Calls.

    @staticmethod
    def param(slot: int, dtype: DTypeLike, shape: Sequence[Any] = (), device: Any = None) -> UOp:
        """A placeholder for argument number `slot` of a call."""
        return as_node(_core.param(slot, shape, dtype, device))

    @staticmethod
    def call_with_outputs(
        values: Sequence[UOp],
        *inputs: UOp,
        name: str | None = None,
        output_pos: Sequence[int] | None = None,
        precompile: bool = False,
        precompile_backward: bool = False,
        grad_fxn: Callable[..., Any] | None = None,
    ) -> tuple[UOp, ...]:
        """Calls the body `values`. Result k has the slot `output_pos[k]`, and the inputs take the others in order."""
        rule = node_rule(grad_fxn, len(values))
        return tuple(
            map(as_node, _core.call_graph(values, inputs, output_pos, name, precompile, precompile_backward, rule))
        )

    # Kernels.

    @staticmethod
    def range(end: int | UOp, axis_id: int, axis_type: Any = None) -> UOp:
        """A counter from 0 to `end` - 1 for the loops of Tensor.custom_kernel. Loops that nest need different ids."""
        counter = UOp.variable(f"range {axis_id}", 0, max((end.vmax if isinstance(end, UOp) else end) - 1, 1))
        vars(counter)["count"] = end
        return counter

    def group(*statements: Any) -> Any:
        """Statements of a custom kernel, one after another."""
        if not statements or isinstance(statements[0], UOp):
            raise _core.BadTypeError("group: this takes the stores and loops of a custom kernel")
        return statements[0].group(*statements[1:])

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self.numel()

    # The spelling of tinygrad's function.py.

    def r(self, op: Any, axis: Sequence[int]) -> UOp:
        """Reduces with Ops.ADD, MUL, MAX or MIN, in this dtype, and keeps the axes."""
        reduce = {Ops.ADD: self.sum, Ops.MUL: self.prod, Ops.MAX: self.max, Ops.MIN: self.min}[op]
        return reduce(axis, keepdim=True).cast(self.dtype)

    def stride(self, steps: Sequence[int]) -> UOp:
        return self[tuple(slice(None, None, step) for step in steps)]


def as_node(handle: _core.Handle | int) -> UOp:
    """A UOp for a handle that nothing else will write."""
    return _core.adopt(UOp.__new__(UOp), handle)


def node_rule(grad_fxn: Callable[..., Any] | None, n_results: int) -> Callable[..., list[Any]] | None:
    """Adapts `grad_fxn(*gradients, call)`, which works on nodes, to the library's form of a gradient rule."""
    if grad_fxn is None:
        return None

    def rule(*tensors: _core.Handle) -> list[Any]:
        nodes = [as_node(tensor) for tensor in tensors]
        n_inputs = len(nodes) - 2 * n_results
        call = _core.node_call(nodes[-1])
        gradients = grad_fxn(nodes[0], call) if n_results == 1 else grad_fxn(*nodes[:n_results], call=call)
        gradients = [gradients] if isinstance(gradients, _core.Handle) else list(gradients)
        # A rule may list every argument of the call, with None for its outputs.
        while len(gradients) > n_inputs and gradients[-1] is None:
            gradients.pop()
        # Or it may leave out the bound variables.
        is_variable = [node.dtype is dtypes.weakint for node in nodes[n_results:-n_results]]
        if len(gradients) == is_variable.count(False):
            rest = iter(gradients)
            gradients = [None if skipped else next(rest) for skipped in is_variable]
        return [0 if gradient is None else gradient for gradient in gradients]

    return rule


def resolve(condition: UOp | bool, default: bool = True) -> bool:
    """The truth of `condition` if bounds decide it, and otherwise `default`."""
    try:
        return bool(condition)
    except _core.BadValueError:
        return default


def ssimplify(value: UOp | int) -> UOp | int:
    return value.ssimplify() if isinstance(value, UOp) else value


def smax(*values: Any) -> UOp | int:
    """The greatest of some integers, plain or symbolic, or of a list of them."""
    return functools.reduce(_core.dim_max, values[0] if isinstance(values[0], list | tuple) else values)


def smin(*values: Any) -> UOp | int:
    """The least of some integers, plain or symbolic, or of a list of them."""
    return functools.reduce(_core.dim_min, values[0] if isinstance(values[0], list | tuple) else values)


def sym_infer(value: UOp | int, var_vals: Mapping[str, int]) -> int:
    return value.sym_infer(var_vals) if isinstance(value, UOp) else value


# The ops of symbolic integers: how Python computes each, and how it is written.
ARITHMETIC: dict[Any, tuple[Callable[..., Any], str]] = {
    Ops.ADD: (operator.add, "({}+{})"),
    Ops.MUL: (operator.mul, "({}*{})"),
    Ops.FLOORDIV: (operator.floordiv, "({}//{})"),
    Ops.MOD: (operator.mod, "({}%{})"),
    Ops.MAX: (smax, "max({}, {})"),
    Ops.MIN: (smin, "min({}, {})"),
}

# The ops whose method has another name.
ALU_METHODS = {"MAX": "maximum", "MIN": "minimum", "SHL": "lshift", "SHR": "rshift"}
ALU_METHODS |= {"AND": "bitwise_and", "OR": "bitwise_or", "XOR": "bitwise_xor"}

sint = int | UOp
Variable = UOp.variable
