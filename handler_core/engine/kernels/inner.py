"""Compiles the functions that only other kernels call.

Numba optimises a function and emits its machine code, and then does both again inside each caller, at every depth.
These are only lowered to LLVM's IR. The outermost kernel then does the rest once.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_I64 = ir.IntType(64)
_POINTER = _I64.as_pointer()


class _Unoptimized(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def inner(function: Callable[..., Any]) -> Any:
    """Make a function callable in kernels."""
    return _callable(function, _emit_call)


def threaded(function: Callable[..., None]) -> Any:
    """Make a function run on several threads. A kernel calls it with their number, and it gets its own thread's.

    `prange` does the same, but takes seconds to compile.
    """
    return _callable(function, _emit_threads)


def _callable(function: Callable[..., Any], emit: Callable[..., Any]) -> Any:
    lowered = cache(partial(_lower, function))

    def typed(_: Any, *given: Any) -> Any:
        result = lowered(tuple(map(types.unliteral, given)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return emit(context, builder, result, cgutils.unpack_tuple(builder, values[0]))

        return result.signature.return_type(types.StarArgTuple(result.signature.args)), generate

    typed.__name__ = function.__name__
    return intrinsic(typed)


def _lower(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    flags, context = compiler.Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
    flags.error_model = "numpy"
    library = _Unoptimized(context.codegen(), function.__name__)
    return compiler.compile_extra(context.typing_context, context, function, argument_types, None, flags, {}, library)


def _emit_call(context: Any, builder: Any, callee: Any, values: list[Any]) -> Any:
    return context.call_internal(builder, callee.fndesc, callee.signature, values)


def _emit_threads(context: Any, builder: Any, callee: Any, values: list[Any]) -> Any:
    """Hand the call to Numba's pool of threads, as a loop over an array at the address 0 with a stride of 1."""
    threads, *arguments = values
    shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [_I64(0), *arguments]))
    entry = _thread_entry(context, builder.module, callee, shared.type)
    loop = [*(cgutils.alloca_once_value(builder, number) for number in (_I64(0), threads, _I64(1))), shared]
    with builder.if_else(builder.icmp_signed("==", threads, _I64(1))) as (alone, together):
        with alone:
            builder.call(entry, loop)
        with together:
            given = [*(builder.bitcast(pointer, _POINTER) for pointer in (entry, *loop)), _I64(0), _I64(1), threads]
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in given])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "numba_parallel_for"), given)
    with builder.if_then(cgutils.is_true(builder, builder.load(builder.bitcast(shared, _POINTER))), likely=False):
        context.call_conv.return_user_exc(builder, MemoryError)  # nothing else in a kernel raises
    return context.get_dummy_value()


def _thread_entry(context: Any, module: Any, callee: Any, shared_type: Any) -> Any:
    """Emit what the pool calls. What the threads share is a mark of failure, and then the arguments."""
    kind = ir.FunctionType(ir.VoidType(), [_POINTER, _POINTER, _POINTER, shared_type])
    entry = ir.Function(module, kind, module.get_unique_name("thread_entry"))
    entry.linkage = "internal"
    entry.attributes.add("noinline")
    builder, (first, count, _, shared) = ir.IRBuilder(entry.append_basic_block()), entry.args
    arguments = cgutils.unpack_tuple(builder, builder.load(shared))[1:]
    with cgutils.for_range(builder, builder.load(count)) as loop:
        values = [builder.add(builder.load(first), loop.index), *arguments]
        status, _ = context.call_internal_no_propagate(builder, callee.fndesc, callee.signature, values)
        with builder.if_then(status.is_error, likely=False):
            builder.store(_I64(1), builder.bitcast(shared, _POINTER))
    builder.ret_void()
    return entry
