"""What a traced forward may have read outside its layer, and whether that has changed since.

A profile of the trace says which functions ran. Their names are then looked up in every module,
class and object that they can reach. So a branch that was not taken costs nothing.
"""

import contextlib
import dis
import enum
import functools
import gc
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .stand_in import CONSTANT_TYPES, MAX_ITEMS, Refusal, cannot_watch

# Code in these modules is the tracer's own, or reads only settings that `CallKey` holds.
_SKIPPED = ("isonorm.", "torch.overrides", "torch.amp.", "torch.distributed.")
_PURE_MODULES = ("builtins", "math", "_operator", "_functools", "_abc")
_IMPURE = (print, open, input, eval, exec)
_GETTER = re.compile(r"(^|_)(get|is|are)_")  # how torch names the functions that read a setting
_IN_THE_KEY = (torch.is_grad_enabled, torch.get_autocast_dtype)
_CONTAINERS = (tuple, list, dict, set, frozenset)
_VALUES = (Tensor, str, int, float, *_CONTAINERS)  # their methods see nothing but their arguments
_CONSTANTS: tuple[type, ...] = (
    *CONSTANT_TYPES,
    *(bytes, enum.Enum, operator.attrgetter, torch.layout, torch.memory_format, torch.finfo),
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, types.MethodDescriptorType),
)
_WRAPPERS = (types.MethodType, staticmethod, classmethod, functools.partial, property)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget")


class Profile:
    """The Python code, with its globals, and the built-in functions that a thread has run."""

    def __init__(self) -> None:
        self.code: dict[types.CodeType, dict[str, object]] = {}
        self.builtins: list[types.BuiltinFunctionType] = []
        self._skipped: types.FrameType | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()  # a finalizer would pass for a part of the forward
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)
            self._skipped = None
            if collects:
                gc.enable()

    def _note(self, frame: types.FrameType, event: str, called: Any) -> None:
        module = frame.f_globals.get("__name__", "")
        if self._skipped is not None:
            if event == "return" and frame is self._skipped:
                self._skipped = None
        elif module.startswith(_SKIPPED):
            self._skipped = frame if event == "call" else None
        elif not module.startswith(("torch.nn.", "contextlib")):
            if event == "call":
                self.code[frame.f_code] = frame.f_globals
            elif event == "c_call" and not isinstance(called.__self__, _VALUES):
                self.builtins.append(called)


class Guards:
    """Watches the values that the profiled code can reach from its globals and from `roots`."""

    def __init__(self, profile: Profile, roots: object) -> None:
        self._reads: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._seen: dict[int, object] = {}
        self._code = profile.code
        self._names = {name for code in self._code for name in (code.co_name, *code.co_names)}
        self._may_read_any_name = not self._names.isdisjoint(
            ["getattr", "hasattr", "vars", "__dict__", "attrgetter"]
        )
        for function in profile.builtins:
            self._follow_builtin(function)
        for code, namespace in self._code.items():
            names = _arguments_of("LOAD_GLOBAL", code)
            self._watch_items(namespace, namespace if "globals" in names else names)
            self._follow(_imported_by(code, namespace))
        self._follow(roots)

    def hold(self) -> bool:
        return all(map(operator.is_, map(operator.call, self._reads), self._values))

    def _watch(self, read: Callable[..., object], *args: object) -> None:
        self._reads.append(functools.partial(read, *args))
        self._values.append(value := read(*args))
        self._follow(value)

    def _watch_equal(self, read: Callable[[], object]) -> None:
        value = read()
        self._watch(lambda: read() == value)

    def _watch_items(self, namespace: Mapping[str, object], names: Iterable[object]) -> None:
        for name in list(names):
            self._watch(namespace.get, name)

    def _follow_builtin(self, function: types.BuiltinFunctionType) -> None:
        module = function.__module__ or ""
        if module.startswith("torch"):
            is_getter = _GETTER.search(function.__name__) and not hasattr(Tensor, function.__name__)
            if is_getter and function not in _IN_THE_KEY:
                self._watch_equal(function)
        elif function in _IMPURE or module not in _PURE_MODULES:
            raise Refusal(f"it calls {function.__qualname__}, which a fused call would skip")

    def _follow(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)], kind = value, type(value)
        if issubclass(kind, type):
            for base in value.__mro__[:-1]:
                self._follow_attributes(base, base.__module__)
        elif issubclass(kind, types.ModuleType):
            self._follow_attributes(value, value.__name__)
        elif kind is types.FunctionType:
            self._follow_function(value)
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, _CONTAINERS):
            self._follow(value.__self__)
        elif issubclass(kind, _WRAPPERS):
            self._follow(tuple(getattr(value, name, None) for name in _WRAPPED))
        elif not issubclass(kind, _CONSTANTS):
            self._follow_object(value)

    def _follow_function(self, function: types.FunctionType) -> None:
        for name in self._names & vars(function).keys():
            self._watch(vars(function).get, name)
        if function.__code__ in self._code:
            self._follow((function.__defaults__, function.__kwdefaults__))
            for cell in function.__closure__ or ():
                if cell != types.CellType():  # it is not empty
                    self._watch(getattr, cell, "cell_contents")

    def _follow_object(self, value: object) -> None:
        kind = type(value)
        if isinstance(value, tuple | frozenset):
            for item in value:
                self._follow(item)
        elif isinstance(value, _CONTAINERS) and len(value) <= MAX_ITEMS:
            self._watch(len, value)  # first, so that no missing item is read
            if isinstance(value, dict):
                self._watch_items(value, value)
            for key in range(len(value)) if isinstance(value, list) else ():
                self._watch(operator.getitem, value, key)
            for key in () if isinstance(value, list) else value:
                self._watch(operator.contains, value, key)
        elif kind is not types.SimpleNamespace and (
            kind.__new__ is not object.__new__ or isinstance(value, nn.Module)
        ):
            raise cannot_watch(kind)
        if kind not in _CONTAINERS and hasattr(value, "__dict__"):
            self._follow_attributes(value, kind.__module__)
            self._follow(kind)

    def _follow_attributes(self, owner: object, module: str) -> None:
        namespace = vars(owner)
        if module.partition(".")[0] in ("torch", "builtins", "math"):
            self._watch_items(namespace, self._names & namespace.keys())
            return
        self._watch_items(namespace, self._names)
        if self._may_read_any_name:
            self._watch_equal(namespace.__len__)
            self._watch_items(
                namespace, (n for n in namespace if n[:2] != "__" and n != "_abc_impl")
            )


def _arguments_of(instruction: str, code: types.CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == instruction}


def _imported_by(code: types.CodeType, namespace: dict[str, object]) -> tuple[object, ...]:
    """The modules that an import inside a function may mean, whether it is relative or not."""
    imports = _arguments_of("IMPORT_NAME", code)
    endings = tuple(f".{name or namespace['__package__']}" for name in imports)
    loaded = sys.modules.copy() if imports else {}
    return tuple(module for name, module in loaded.items() if f".{name}".endswith(endings))
