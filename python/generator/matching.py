"""Pairs the Python parameters of an entry with the C parameters of its function, and says how each type crosses."""

from __future__ import annotations

from dataclasses import dataclass, field

from headers import CParameter, Entry, HeaderError, Parameter, Source

Enums = dict[str, dict[str, str]]


@dataclass
class Crossing:
    """How one C type comes from Python, or goes back. `code` is C, with {} for the value."""

    code: str
    hint: str
    none: str | None = None  # what None becomes, unless `code` takes it already
    is_list: bool = False


ARGUMENTS = {
    "tin_tensor *": Crossing("py_to_tensor(&call, {})", "Operand", "NULL"),
    "tin_tuple *": Crossing("py_to_tuple(&call, {})", "Sequence[Operand]", "NULL"),
    "bool": Crossing("py_to_bool(&call, {})", "object"),
    "int": Crossing("py_to_int(&call, {})", "builtins.int", "TIN_NONE"),
    "int64_t": Crossing("py_to_int64(&call, {})", "builtins.int", "TIN_NONE"),
    "uint64_t": Crossing("py_to_uint64(&call, {})", "builtins.int"),
    "size_t": Crossing("py_to_uint64(&call, {})", "builtins.int"),
    "tin_dim": Crossing("py_to_dim(&call, {})", "Dim", "TIN_NONE"),
    "double": Crossing("py_to_double(&call, {})", "builtins.float", "NAN"),
    "tin_dtype": Crossing("py_to_dtype(&call, {})", "DType | str"),
    "char *": Crossing("py_to_string(&call, {})", "str | PathLike[str]"),
    "void *": Crossing("py_to_memory(&call, {})", "object", "NULL"),
    "PyObject *": Crossing("{}", "Any"),
}
DEVICE = Crossing("py_to_device(&call, {})", "str | Sequence[str]")
BOUNDS = Crossing("py_to_dim_pairs(&call, {})", "Dims", is_list=True)
LISTS = {
    "tin_tensor **": Crossing("py_to_tensors(&call, {})", "Operand | Sequence[Operand]", is_list=True),
    "int64_t *": Crossing("py_to_int64s(&call, {})", "Ints", is_list=True),
    "tin_dim *": Crossing("py_to_dims(&call, {})", "Dims", is_list=True),
    "double *": Crossing("py_to_doubles(&call, {})", "builtins.float | Sequence[builtins.float]", is_list=True),
    "char **": Crossing("py_to_strings(&call, {})", "str | Sequence[str]", is_list=True),
}
RESULTS = {
    "tin_tensor *": Crossing("py_from_tensor(&call, {})", "{tensor}"),
    "tin_tuple *": Crossing("py_from_tuple(&call, {})", "tuple[{tensor}, ...]"),
    "bool": Crossing("PyBool_FromLong({})", "builtins.bool"),
    "int": Crossing("PyLong_FromLong({})", "builtins.int"),
    "int64_t": Crossing("PyLong_FromLongLong({})", "builtins.int"),
    "uint64_t": Crossing("PyLong_FromUnsignedLongLong({})", "builtins.int"),
    "size_t": Crossing("PyLong_FromSize_t({})", "builtins.int"),
    "tin_dim": Crossing("py_from_dim(&call, {})", "Dim"),
    "double": Crossing("PyFloat_FromDouble({})", "builtins.float"),
    "tin_dtype": Crossing("py_from_dtype({})", "DType"),
    "char *": Crossing("py_from_string(&call, {})", "Any"),
    "PyObject *": Crossing("{}", "Any"),
}


@dataclass
class Argument:
    c: CParameter
    source: Source
    crossing: Crossing | None  # None if the source is a C expression


@dataclass
class Match:
    entry: Entry
    arguments: list[Argument] = field(default_factory=list)
    outputs: list[CParameter] = field(default_factory=list)  # trailing pointers that the function fills
    reverse: Parameter | None = None


def is_opaque(c_type: str) -> bool:
    return c_type.startswith("tin_") and c_type.endswith(" *")


def result_crossing(c_type: str, enums: Enums) -> Crossing:
    if c_type in RESULTS:
        return RESULTS[c_type]
    if c_type in enums:
        return RESULTS["int"]
    if is_opaque(c_type):
        return Crossing(f'py_from_object(&call, (void *){{}}, "{c_type[:-2]}")', "Object")
    raise HeaderError(f"no Python type stands for the result {c_type}")


def argument_crossing(c: CParameter, enums: Enums) -> Crossing:
    if c.type == "char *" and c.name == "device":
        return DEVICE
    if c.type in ARGUMENTS:
        return ARGUMENTS[c.type]
    if c.type in enums:
        return Crossing(f"{c.type}_values[py_to_choice(&call, {{}}, {c.type}_names)]", "str")
    if is_opaque(c.type):
        return Crossing(f'py_to_object(&call, {{}}, "{c.type[:-2]}")', "Object", "NULL")
    raise HeaderError(f"no Python type stands for {c.type} {c.name}")


def list_crossing(c: CParameter) -> Crossing:
    if c.type not in LISTS:
        return Crossing(f'py_to_objects(&call, {{}}, "{c.type[:-3]}")', "Sequence[Object]", is_list=True)
    return BOUNDS if (c.type, c.name) == ("tin_dim *", "bounds") else LISTS[c.type]


def next_source(c: CParameter, sources: list[Source]) -> Source:
    """Takes the first of `sources`, except that `dtype` and `device` go by name."""
    name = "dtype" if c.type == "tin_dtype" else c.name
    named = [source for source in sources if source.name == name and name in ("dtype", "device")]
    source = named[0] if named and not sources[0].fixed else sources[0]
    sources.remove(source)
    return source


def match(entry: Entry, enums: Enums) -> Match:
    found = Match(entry)
    sources, left = list(entry.sources), list(entry.function.parameters)
    if not any(c.name == "reverse" for c in left):
        found.reverse = next((parameter for parameter in entry.parameters if parameter.name == "reverse"), None)
        sources = [source for source in sources if source.name != "reverse"]

    while sources and left:
        c = left.pop(0)
        source = next_source(c, sources)
        has_items = c.type in LISTS or (c.type.endswith(" **") and is_opaque(c.type[:-1]))
        is_list = c.is_const and has_items and bool(left) and left[0].type == "int"
        if is_list:
            left.pop(0)
        crossing = None if source.fixed else list_crossing(c) if is_list else argument_crossing(c, enums)
        found.arguments.append(Argument(c, source, crossing))

    if sources:
        raise HeaderError(f"no C parameter is left for {sources[0].name or sources[0].fixed}")
    for c in left:
        if c.is_const or not c.type.endswith("*") or c.type == "tin_tensor *":
            raise HeaderError(f"nothing fills the C parameter {c.name}")
        found.outputs.append(CParameter(c.type[:-1].strip(), c.name, is_const=False))
    return found
