"""Sixteen float32 numbers that compiled code treats as one: a SIMD register, on any processor.

A curve is too short for the compiler to vectorise its loops well, so the kernels say it outright.
Lanes do arithmetic with each other and with numbers. Nothing here checks array bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)
intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which is the compiler's


class _Lanes(types.Type):
    pass


_lanes = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _vectors(context: Any, builder: Any, signature: Any, values: Any) -> list:
    """The arguments as vectors, with each number repeated in every lane."""

    def repeat(number: Any, kind: Any) -> Any:
        first = builder.insert_element(
            _VECTOR(None), context.cast(builder, number, kind, types.float32), _INDEX(0)
        )
        return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))

    return [value if kind == _lanes else repeat(value, kind) for value, kind in zip(values, signature.args)]


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> tuple:
    """array.flat[offset : offset + LANES] of a C-ordered float32 array."""
    return _lanes(array, types.intp), lambda *call: call[1].load(_address(*call), align=4)


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> tuple:
    def emit(*call: Any) -> None:
        call[1].store(call[3][2], _address(*call), align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def fill(_: Any, number: Any) -> tuple:
    return _lanes(number), lambda *call: _vectors(*call)[0]


@intrinsic
def if_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> tuple:
    """np.where(a > b, then, otherwise)."""

    def emit(*call: Any) -> Any:
        builder, vectors = call[1], _vectors(*call)
        return builder.select(builder.fcmp_ordered(">", *vectors[:2]), *vectors[2:])

    return _lanes(a, b, then, otherwise), emit


@intrinsic
def total(_: Any, value: Any) -> tuple:
    """The sum of the lanes, as float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        single = _VECTOR.element
        kind = ir.FunctionType(single, [single, _VECTOR])
        add = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f32")
        return builder.fpext(
            builder.call(add, [single(-0.0), values[0]], fastmath=["reassoc"]), ir.DoubleType()
        )

    return types.float64(_lanes), emit


def _define(instruction: str, operation: Callable) -> None:
    def emit(*call: Any) -> Any:
        return getattr(call[1], instruction)(*_vectors(*call), flags=["contract"])

    type_callable(operation)(lambda _: lambda a, b: _lanes if _lanes in (a, b) else None)
    for kinds in [(_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes)]:
        lower_builtin(operation, *kinds)(emit)


_define("fadd", operator.add)
_define("fadd", operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)
_define("fdiv", operator.truediv)
