"""A compiler that optimizes and generates machine code once for each function that Python calls.

Numba optimizes every function together with its callees, and generates machine code for it, even
if it is only ever inlined. A kernel at depth d of the call graph is thus processed d times. Here,
callees remain LLVM IR until an entry point links all of them into one module.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _EnvironmentRecorder:
    """A proxy for Numba's code generator that postpones `set_env`, which requires machine code."""

    def __init__(self, codegen: Any, environments: dict[str, Any]) -> None:
        self._codegen, self.set_env = codegen, environments.__setitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._codegen, name)


class _DeferredLibrary(JITCodeLibrary):
    """The code of one function, which is linked and optimized when its address is first needed."""

    def __init__(self, codegen: Any, name: str) -> None:
        super().__init__(codegen, name)
        self._environments: dict[str, Any] = {}
        self._has_machine_code = False

    @property
    def codegen(self) -> Any:
        if self._has_machine_code:
            return self._codegen
        return _EnvironmentRecorder(self._codegen, self._environments)

    def add_llvm_module(self, ll_module: Any) -> None:
        self._final_module.link_in(ll_module)

    def finalize(self) -> None:
        self._finalized = True
        for library in self._linking_libraries:
            self._reload_init.update(library._reload_init)

    def get_pointer_to_function(self, name: str) -> int:
        if not self._has_machine_code:
            if all(function.name != name for function in self._final_module.functions):
                return 0  # Numba requests the Python wrapper even of a function that has none.
            self._generate_machine_code()
        return int(super().get_pointer_to_function(name))

    def _get_module_for_linking(self) -> Any:
        # Only Numba's own libraries and its cache call this, and they expect a complete module.
        if not self._has_machine_code:
            self._generate_machine_code()
        return super()._get_module_for_linking()

    def _finalize_final_module(self) -> None:
        super()._finalize_final_module()
        self._has_machine_code = True

    @cached_property
    def _inlinable_module(self) -> Any:
        """The function without its callees, as definitions that are discarded once inlined."""
        module = self._final_module.clone()
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = "linkonce_odr"
        _simplify_module(self._codegen, module)
        return module

    def _generate_machine_code(self) -> None:
        self._ensure_finalized()
        environments = dict(self._environments)
        for library in _sort_dependencies(self):
            if _is_deferred(library):
                module = library._inlinable_module
                environments |= library._environments
            else:
                module = library._get_module_for_linking()
            self._final_module.link_in(module, preserve=True)
        for function in self._final_module.functions:
            # A public symbol could resolve to another version of the callee in cached code.
            if function.linkage == llvm.Linkage.linkonce_odr and function.name.startswith("_ZN"):
                function.linkage = "internal"
        _simplify_module(self._codegen, self._final_module)
        self._optimize_final_module()
        self._final_module.verify()
        self._finalize_final_module()
        for name, environment in environments.items():
            self._codegen.set_env(name, environment)


def _is_deferred(library: Any) -> bool:
    return isinstance(library, _DeferredLibrary) and not library._has_machine_code


def _sort_dependencies(root: Any) -> list[Any]:
    """Return the libraries that `root` needs, callers first: LLVM links only what is referenced."""
    postorder: dict[Any, None] = {}

    def visit_callees(library: Any) -> None:
        for callee in library._linking_libraries:
            if callee not in postorder:
                if _is_deferred(callee):
                    visit_callees(callee)
                postorder[callee] = None

    visit_callees(root)
    return list(reversed(postorder))


def _simplify_module(codegen: Any, module: Any) -> None:
    """Remove the redundant stack slots and tuple packing from the unoptimized IR of `module`."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, codegen._pass_builder())


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class WholeProgramCompiler(Compiler):
    """Numba's pipeline, in which the function and everything that it calls is optimized once."""

    def compile_extra(self, func: Any) -> Any:
        # The caller holds Numba's compiler lock, so no other thread observes the replacement.
        codegen = self.state.targetctx.codegen()
        library_class, codegen._library_class = codegen._library_class, _DeferredLibrary
        try:
            with _pause_garbage_collection():
                return super().compile_extra(func)
        finally:
            codegen._library_class = library_class
