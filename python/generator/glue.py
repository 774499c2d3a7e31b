"""Writes the C function behind each entry, and the tables that list them."""

from __future__ import annotations

import json

from headers import REQUIRED, SELF, Entry, Parameter
from matching import Argument, Enums, Match, result_crossing


def c_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("??", "?\\?")


def symbol(entry: Entry) -> str:
    return ("function_" if entry.in_module else "method_") + entry.name


def build_value(value: object) -> tuple[str, list[str]]:
    """The format and arguments with which Py_BuildValue makes `value`."""
    if isinstance(value, tuple):
        parts = [build_value(item) for item in value]
        return f"({''.join(form for form, _ in parts)})", [word for _, words in parts for word in words]
    if value is None or value is REQUIRED or isinstance(value, bool):
        return "O", [f"Py_{value}"]
    if isinstance(value, int):
        return "L", [f"{value}LL"]
    if isinstance(value, float):
        return "d", [repr(value).replace("inf", "(double)INFINITY")]
    return "s", [c_string(str(value))]


def binding_lines(entry: Entry) -> list[str]:
    parameters = entry.parameters
    names = ", ".join([c_string(parameter.name) for parameter in parameters] + ["NULL"])
    positional = sum(not (parameter.is_rest or parameter.keyword_only) for parameter in parameters)
    variadic = int(any(parameter.is_rest for parameter in parameters))
    form, words = build_value(tuple(parameter.default for parameter in parameters))
    return [
        f"static const char *const names[] = {{{names}}};",
        f"static py_signature signature = {{names, {len(parameters)}, {positional}, {variadic}}};",
        f"if (!signature.defaults) signature.defaults = Py_BuildValue({', '.join([c_string(form), *words])});",
        f"PyObject *given[{len(parameters) + 1}];",
        "if (!py_bind(&call, &signature, args, n_args, keywords, given)) return py_end(&call, NULL);",
    ]


def given(entry: Entry, parameter: Parameter | None) -> str:
    if parameter is None:
        return "NULL"
    return "self" if parameter is SELF else f"given[{entry.parameters.index(parameter)}]"


def conversion_line(entry: Entry, argument: Argument, variable: str) -> str:
    source, crossing = argument.source, argument.crossing
    assert crossing is not None
    value = given(entry, source.first)
    if source.rest:
        value = f"py_gather(&call, {value}, {given(entry, source.rest)})"
    code = crossing.code.format(value)
    if crossing.is_list:
        return f"py_list {variable} = {code};"
    if crossing.none and source.first and source.first.takes_none:
        code = f"{value} == Py_None ? {crossing.none} : {code}"
    return f"{'const ' if argument.c.type == 'char *' else ''}{argument.c.type} {variable} = {code};"


def argument_lines(match: Match) -> tuple[list[str], list[str]]:
    """The statements that convert the arguments, and the expressions to pass."""
    lines, passed, latest_list = [], [], ""
    for number, argument in enumerate(match.arguments):
        variable, fixed = f"a{number}", argument.source.fixed
        if fixed:
            passed.append({"paired": f"{latest_list}.paired", "call": "&call"}.get(fixed, fixed))
            continue
        lines.append(conversion_line(match.entry, argument, variable))
        if argument.crossing and argument.crossing.is_list:
            latest_list = variable
            passed.append(f"{variable}.items, {variable}.count")
        else:
            passed.append(variable)
    if match.reverse:
        lines.append(f"bool reverse = py_to_bool(&call, {given(match.entry, match.reverse)});")
        passed[:2] = ["reverse ? a1 : a0", "reverse ? a0 : a1"]
    for number, output in enumerate(match.outputs):
        lines.append(f"{'const ' if output.type == 'char *' else ''}{output.type} out{number} = 0;")
        passed.append(f"&out{number}")
    return lines, passed


def output_code(match: Match, enums: Enums) -> str:
    """What a function that returns a status, or nothing, gives Python."""
    outputs = [f"out{number}" for number in range(len(match.outputs))]
    if not outputs:
        return "Py_NewRef(self)" if "returns_self" in match.entry.flags else "Py_NewRef(Py_None)"
    if len(outputs) > 1 and all(output.type == "tin_tensor *" for output in match.outputs):
        return f"py_from_tensors(&call, TIN_TENSORS({', '.join(outputs)}))"
    codes = [result_crossing(output.type, enums).code.format(name) for output, name in zip(match.outputs, outputs)]
    return codes[0] if len(codes) == 1 else f'Py_BuildValue("({"N" * len(codes)})", {", ".join(codes)})'


def result_code(match: Match, enums: Enums) -> str:
    result = match.entry.function.result
    if result == "void":
        return output_code(match, enums)
    if result == "tin_status":
        code = f"result == TIN_OK ? {output_code(match, enums)} : py_raise(&call)"
    elif result == "tin_tensor **":
        code = "py_from_tensors(&call, result, out0)"
    else:
        code = result_crossing(result, enums).code.format("result")
    return f"py_as_list({code})" if "returns_list" in match.entry.flags else code


def call_lines(match: Match, passed: list[str]) -> list[str]:
    function = match.entry.function
    call = f"{function.name}({', '.join(passed)});"
    if function.result != "void":
        call = f"{'const ' if function.result == 'char *' else ''}{function.result} result = {call}"
    if "waits" in match.entry.flags:
        return ["PyThreadState *thread = PyEval_SaveThread();", call, "PyEval_RestoreThread(thread);"]
    return [call]


def function_text(match: Match, enums: Enums) -> str:
    entry = match.entry
    body = ["py_call call;", f"py_begin(&call, {c_string(entry.name)}, {'self' if entry.is_method else 'NULL'});"]
    if not (entry.is_method or entry.in_module):
        body.append("call.saw_tensor = true;")  # Tensor.arange(n) is a Tensor, even if n is a UOp
    if "property" in entry.flags:
        head = "PyObject *self, void *closure"
    else:
        head = "PyObject *self, PyObject *const *args, Py_ssize_t n_args, PyObject *keywords"
        body += binding_lines(entry)
    conversions, passed = argument_lines(match)
    body += [*conversions, "if (call.failed) return py_end(&call, NULL);", *call_lines(match, passed)]
    body.append(f"return py_end(&call, {result_code(match, enums)});")
    return f"static PyObject *{symbol(entry)}({head}) {{\n" + "".join(f"  {line}\n" for line in body) + "}\n"


def text_signature(entry: Entry) -> str:
    """The first line of a docstring, from which inspect.signature reads."""
    parts = ["$self", "/"] if entry.is_method else []
    for parameter in entry.parameters:
        if parameter.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if parameter.default is REQUIRED else f"={parameter.default!r}"
        parts.append(f"*{parameter.name}" if parameter.is_rest else parameter.name + default)
    return f"{entry.name}({', '.join(parts)})\n--\n\n"


def table_row(entry: Entry) -> str:
    if "property" in entry.flags:
        return f"{{{c_string(entry.name)}, {symbol(entry)}, NULL, {c_string(entry.function.doc)}}}"
    flags = "METH_FASTCALL | METH_KEYWORDS" + ("" if entry.is_method or entry.in_module else " | METH_STATIC")
    doc = c_string(text_signature(entry) + entry.function.doc)
    return f"{{{c_string(entry.name)}, (PyCFunction)(void (*)(void)){symbol(entry)}, {flags}, {doc}}}"


def table_text(declaration: str, entries: list[Entry]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"  {table_row(entry)},\n" for entry in entries) + "  {0},\n};\n"


def enum_text(name: str, members: dict[str, str]) -> str:
    return (
        f"static const char *const {name}_names[] = {{{', '.join(map(c_string, members))}, NULL}};\n"
        f"static const {name} {name}_values[] = {{{', '.join(members.values())}}};\n"
    )


def glue_text(matches: list[Match], enums: Enums, includes: list[str]) -> str:
    entries = [match.entry for match in matches]
    functions = [function_text(match, enums) for match in matches]
    used_enums = [name for name in enums if any(f"{name}_names" in function for function in functions)]
    in_class = [entry for entry in entries if not entry.in_module]
    return "\n".join(
        [
            "/* Generated from the headers by python/generator. */",
            '#include "binding.h"',
            *(f'#include "{path}"' for path in includes),
            "#include <math.h>\n",
            *(enum_text(name, enums[name]) for name in used_enums),
            *functions,
            table_text("PyMethodDef py_functions", [entry for entry in entries if entry.in_module]),
            table_text("PyMethodDef py_methods", [entry for entry in in_class if "property" not in entry.flags]),
            table_text("PyGetSetDef py_properties", [entry for entry in in_class if "property" in entry.flags]),
        ]
    )
