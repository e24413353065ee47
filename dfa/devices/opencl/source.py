"""Assembles a program's text: the kernel files, the record declarations and the formulas as C."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from dfa.devices.opencl.encoder import BASIC_FUNCTIONS, FUNCTION_NAMES, Wants
from dfa.devices.opencl.records import DECLARATIONS
from dfa.formulas.activations import BUILT_IN
from dfa.formulas.expr import FUNCTIONS, Expr, ordered
from dfa.formulas.stored import Formula
from dfa.formulas.traced import Formulas, Traced, activation_with_slope

_PACKAGE = Path(__file__).parents[2]
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"


def program_source(text: str, defines: Mapping[str, int], formulas: Formulas, wants: Wants) -> str:
    """`text` with all that the CPU and GPU kernels share ahead of it."""
    defines = {
        **defines,
        "STATES": formulas.states,
        "FACTORS": max(1, len(formulas.factors.outputs)),
        "ACTIVATIONS": len(wants.activations),
        "IMAGES": wants.images,
        "SOFTMAX": formulas.softmax,
        "RANKS_BY_SUMS": formulas.ranks_by_sums,
        "DENSE_TARGETS": formulas.dense_targets,
        "TENSORS": wants.tensors,
    }
    parts = defines_of(defines)
    parts += [kernel_text("common.cl"), DECLARATIONS]
    parts.append(_formulas(formulas, wants.activations or [BUILT_IN["identity"]], double=bool(defines["DOUBLE"])))
    parts.append(_tensor_functions(FUNCTION_NAMES if wants.tensors else BASIC_FUNCTIONS))
    return "\n".join([*parts, kernel_text("elements.cl", "images.cl", "tensors.cl"), text])


def defines_of(constants: Mapping[str, object]) -> list[str]:
    return [f"#define {name} {_literal(value)}" for name, value in constants.items()]


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return f"{value:d}" if isinstance(value, int) else str(value)


def instance(template: str, constants: Mapping[str, object]) -> str:
    """Kernel text that is repeated with other constants."""
    return "\n".join([*defines_of(constants), template, *(f"#undef {name}" for name in constants)])


@cache
def kernel_text(*names: str) -> str:
    return "\n".join((KERNELS / name).read_text(encoding="utf-8") for name in names)


def _tensor_functions(names: Sequence[str]) -> str:
    """The trainer's quick square root and maximum are left out, since they can lose a NaN."""
    texts = {name: function.c for name, function in FUNCTIONS.items()}
    texts |= {"copy": "{}", "multiply_add": "multiply_add({}, {}, {})", "sqrt": "sqrt({})"}
    texts["maximum"] = "{1} != {1} ? {1} : maximum({0}, {1})"
    bodies = {FUNCTION_NAMES.index(name): texts[name].format(*"abc") for name in names}
    cases = "".join(f"case {number}: return {body};\n" for number, body in bodies.items())
    return (
        f"#define FUNCTIONS(X) {' '.join(f'X({number})' for number in bodies)}\n"
        "INLINE vec apply_function(int function, vec a, vec b, vec c) {\n"
        f"switch (function) {{\ndefault:\n{cases}}}}}\n"
    )


def _formulas(formulas: Formulas, activations: Sequence[Formula], double: bool) -> str:
    cases = "".join(
        f"case {index}: {{\n{_body(activation_with_slope(formula), ['a'], ['*value', '*slope'], double)}break; }}\n"
        for index, formula in enumerate(activations)
    )
    stored = [f"stored[{i}]" for i in range(1 + formulas.states)]
    factors = [f"(vec)factors[{i}]" for i in range(len(formulas.factors.outputs))]
    return (
        f"INLINE void activate(int which, vec a, vec *value, vec *slope) {{\nswitch (which) {{\ndefault:\n{cases}}}}}\n"
        "INLINE void output_logit(vec z, vec *value, vec *slope) {\n"
        f"{_body(formulas.logit, ['z'], ['*value', '*slope'], double)}}}\n"
        "INLINE void output_merit(vec z, vec *value) {\n"
        f"{_body(formulas.merit, ['z'], ['*value'], double)}}}\n"
        "INLINE void loss_term(vec z, vec y, vec *value, vec *slope) {\n"
        f"{_body(formulas.loss, ['z', 'y'], ['*value', '*slope'], double)}}}\n"
        "INLINE void rule_signal(vec e, vec y, vec *signal) {\n"
        f"{_body(formulas.signal, ['e', 'y'], ['*signal'], double)}}}\n"
        "INLINE void optimize(vec gradient, vec *stored, const real *factors) {\n"
        f"{_body(formulas.optimize, ['gradient', *stored, *factors], stored, double)}}}\n"
    )


def _body(function: Traced, inputs: Sequence[str], outputs: Sequence[str], double: bool) -> str:
    """One statement for each node of the formula."""
    names: dict[Expr, str] = {}
    given = dict(zip(function.inputs, inputs, strict=True))
    lines = []
    for node in [*given, *ordered(function.outputs, given)]:
        names[node] = f"t{len(names)}"
        lines.append(f"const vec {names[node]} = {given.get(node) or _expression(node, names, double)};\n")
    return "".join(lines + [f"{out} = {names[node]};\n" for out, node in zip(outputs, function.outputs, strict=True)])


def _expression(node: Expr, names: Mapping[Expr, str], double: bool) -> str:
    if node.op == "constant":
        if not math.isfinite(node.value):
            return "(vec)" + repr(node.value).replace("inf", "INFINITY").upper()
        return f"(vec){node.value!r}{'' if double else 'f'}"
    if node.op == "add":
        for term, product in (node.args, node.args[::-1]):
            if product.op == "multiply" and all(arg in names for arg in product.args):
                return "multiply_add({}, {}, {})".format(*(names[arg] for arg in (*product.args, term)))
    return FUNCTIONS[node.op].c.format(*(names[arg] for arg in node.args))
