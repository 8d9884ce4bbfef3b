"""Every use that skdist makes of numba's private parts.

``numba.njit`` would compile the kernels correctly, but it starts slowly for two reasons. It first
loads numba's implementations of all of Python and NumPy, which takes 0.4 s, even for a function
that is in its cache. It also optimises each function three times. A kernel is one call whose
vector code is written by hand, so it needs none of those implementations and one optimisation.

This module therefore runs numba's compiler in contexts of its own. They load no registry, and share
no state with the contexts of the user's numba functions. The tests run it on the lowest and on the
newest numba. On a version where it no longer works, a call raises an error that names the version.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numba
from llvmlite import binding, ir


@contextmanager
def _naming_the_version() -> Iterator[None]:
    """Turn the errors that a change to numba's private parts would cause into a clear one."""
    try:
        yield
    except (AttributeError, ImportError, TypeError, numba.NumbaError) as error:
        raise RuntimeError(
            f"skdist could not build a kernel with numba {numba.__version__} "
            f"({type(error).__name__}: {error}). If that numba is newer than this skdist, "
            "upgrade skdist or install an earlier numba."
        ) from error


with _naming_the_version():
    from numba import _dynfunc
    from numba.core import compiler, externals
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.cpu import CPUContext
    from numba.core.imputils import Registry
    from numba.core.typing import BaseContext
    from numba.core.typing.templates import AbstractTemplate, Signature
    from numba.misc.appdirs import AppDirs

_OPTIMISATION_LEVEL = 1
"""The higher levels take a third longer, and make no hand-vectorised kernel faster."""

Writer = Callable[[ir.IRBuilder, ir.Value], ir.Value]
"""Writes the instructions that compute a function's result from its one argument."""


class Machine(NamedTuple):
    """LLVM's name of the CPU to generate code for, and its features, as in "+avx,+fma"."""

    cpu_name: str
    features: str


class MachineCode(NamedTuple):
    """A compiled function, in the form in which it is cached.

    Attributes
    ----------
    entry_symbol : str
        The symbol of the wrapper that Python calls.
    environment_symbol : str
        The symbol of the variable that must point to numba's environment of the function.
    object_file : bytes
        The object file that defines both.
    """

    entry_symbol: str
    environment_symbol: str
    object_file: bytes


def user_cache_folder() -> Path:
    """Return the folder in which numba caches functions whose own folder is read-only."""
    return Path(AppDirs(appname="numba", appauthor=False).user_cache_dir)


class _Library(JITCodeLibrary):
    """The LLVM modules of one function, which are optimised once and become an object file."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        """Leave all optimisation to ``to_object_file``."""
        module.data_layout = self._codegen._data_layout

    def to_object_file(self) -> bytes:
        target_machine = self._codegen._tm
        self._codegen._check_llvm_bugs()
        # The kernels are vectorised by hand, so LLVM's vectorisers would only take time.
        options = binding.create_pipeline_tuning_options(speed_level=_OPTIMISATION_LEVEL)
        options.loop_vectorization = False
        options.slp_vectorization = False
        builder = binding.create_pass_builder(target_machine, options)
        builder.getModulePassManager().run(self._final_module, builder)
        return target_machine.emit_object(self._final_module)


class _Codegen(JITCPUCodegen):
    """numba's code generator and loader, for a machine of our choice."""

    _library_class = _Library

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        super().__init__("skdist")

    def _get_host_cpu_name(self) -> str:
        return self._machine.cpu_name

    def _get_host_cpu_features(self) -> str:
        return self._machine.features


def _run_body(argument: object) -> int:
    """Stands for the code that a ``Writer`` writes. Python never runs this function."""
    raise NotImplementedError


def _kernel(argument: object) -> int:
    """The Python source of every kernel."""
    return _run_body(argument)


# These declarations do what `numba.extending.intrinsic` does, which would load the registries.
class _BodyTemplate(AbstractTemplate):
    """Declares that ``_run_body`` takes any argument, and returns an integer."""

    key = _run_body

    def generic(self, args: Sequence[numba.types.Type], kwargs: object) -> Signature:
        return numba.int64(*args)


_lowerings = Registry("skdist")


@_lowerings.lower(_run_body, numba.types.Any)
def _lower_body(
    context: _TargetContext, builder: ir.IRBuilder, signature: object, args: Sequence[ir.Value]
) -> ir.Value:
    return context.writer(builder, args[0])


class _TypingContext(BaseContext):
    """A typing context that knows only ``_run_body``."""

    def __init__(self) -> None:
        super().__init__()
        self.insert_global(_run_body, numba.types.Function(_BodyTemplate))

    def refresh(self) -> None:
        """Load none of numba's declarations for Python and NumPy."""


class _TargetContext(CPUContext):
    """A target context without numba's runtime, since a kernel allocates nothing."""

    writer: Writer
    """Writes the body of the kernel that is being compiled."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        super().__init__(_TypingContext())

    def init(self) -> None:
        self.is32bit = self.address_size == 32
        self._internal_codegen = _Codegen(self._machine)
        externals.c_math_functions.install(self)

    def load_additional_registries(self) -> None:
        """Load none of numba's implementations of Python and NumPy."""
        self.install_registry(_lowerings)

    def post_lowering(self, module: ir.Module, library: _Library) -> None:
        """Link nothing else into the function."""


@cache
def _context_for(machine: Machine) -> _TargetContext:
    return _TargetContext(machine)


def compile_function(
    writer: Writer, argument: numba.types.Type, machine: Machine, holds_gil: bool
) -> MachineCode:
    """Compile a numba function of one argument that returns an integer, in nopython mode."""
    with global_compiler_lock, _naming_the_version():
        flags = compiler.Flags()
        flags.release_gil = not holds_gil
        flags.error_model = "numpy"
        flags.no_cfunc_wrapper = True
        flags.no_rewrites = True
        # With this flag numba stops at LLVM's modules, and leaves their machine code to us.
        flags.no_compile = True
        context = _context_for(machine)
        context.writer = writer
        result = compiler.compile_extra(
            typingctx=context.typing_context,
            targetctx=context,
            func=_kernel,
            args=(argument,),
            return_type=numba.int64,
            flags=flags,
            locals={},
        )
        return MachineCode(
            entry_symbol=result.fndesc.llvm_cpython_wrapper_name,
            environment_symbol=context.get_env_name(result.fndesc),
            object_file=result.library.to_object_file(),
        )


def load_function(machine_code: MachineCode, machine: Machine) -> Callable[..., int]:
    """Link machine code into this process, and return it as a Python function."""
    with global_compiler_lock, _naming_the_version():
        loader = _context_for(machine).codegen()
        engine = loader._engine._ee
        engine.add_object_file(binding.ObjectFileRef.from_data(machine_code.object_file))
        engine.finalize_object()
        address = engine.get_function_address(machine_code.entry_symbol)
        environment = _dynfunc.Environment({})
        loader.set_env(machine_code.environment_symbol, environment)
        module = sys.modules[__name__]
        docstring = "A compiled kernel."
        kept_alive = (loader,)
        return _dynfunc.make_function(module, "kernel", docstring, address, environment, kept_alive)
