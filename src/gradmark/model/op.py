"""`Op` and `Implementation`: what a user registers."""

import importlib.util
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args

from gradmark.model.dtypes import dtype_name
from gradmark.model.errors import UnavailableError, unknown

Contract = Literal["exact", "pinned", "surrogate"]
Function = Callable[..., Any]
AnyFunction = TypeVar("AnyFunction", bound=Function)

# Every op made in this process, oldest first. Discovery reads what each import adds.
created_ops: list["Op"] = []


@dataclass(frozen=True)
class Implementation:
    """One way to compute an op. `Op.implementation` makes these and describes the fields."""

    name: str
    function: Function
    devices: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    requires: tuple[str, ...] = ()
    lazy: bool = False
    third_party: bool = False

    def missing_packages(self) -> tuple[str, ...]:
        return tuple(name for name in self.requires if not _is_installed(name))

    def resolve(self) -> Function:
        """The callable to measure. Raises `UnavailableError` where it cannot run."""
        if missing := self.missing_packages():
            raise UnavailableError(f"needs {', '.join(missing)}, which is not installed")
        if not self.lazy:
            return self.function
        try:
            function: Function = self.function()
        except ModuleNotFoundError as error:
            raise UnavailableError(f"needs {error.name}, which is not installed") from error
        if not callable(function):
            raise TypeError(f"the lazy implementation {self.name!r} must return a function")
        return function


class Op:
    """A differentiable operation: its inputs, its oracle, and its implementations.

    Args:
        name: What suites and results call it.
        inputs: Takes a shape, and any params that it names, and returns the positional arguments.
        reference: The oracle. It runs in float64 on the CPU.
        gradient: "exact" accepts any valid subgradient at a kink, "pinned" only the reference's.
            With "surrogate", the reference's backward is the definition.
        constant: Positions of floating tensors that get no gradient.
        shapes: Example shapes, for an op that is not 2-D.
        params: Example sets of params, one for each variant that should be checked.
    """

    def __init__(
        self,
        name: str,
        *,
        inputs: Function,
        reference: Function,
        gradient: Contract = "exact",
        constant: int | Iterable[int] = (),
        shapes: Iterable[Sequence[int]] = (),
        params: Mapping[str, Any] | Iterable[Mapping[str, Any]] = (),
    ) -> None:
        _require_name("an op", name)
        if gradient not in get_args(Contract):
            raise ValueError(unknown("gradient contract", str(gradient), get_args(Contract)))
        if not callable(inputs) or not callable(reference):
            raise TypeError(f"op {name!r}: inputs and reference must be functions")
        self.name = name
        self.inputs = inputs
        self.reference = reference
        self.gradient = gradient
        self.constant = (constant,) if isinstance(constant, int) else tuple(constant)
        if not all(isinstance(position, int) and position >= 0 for position in self.constant):
            raise TypeError(f"op {name!r}: constant takes argument positions, counted from 0")
        try:
            self.shapes = tuple(tuple(int(size) for size in shape) for shape in shapes)
        except TypeError:
            raise TypeError(f"op {name!r}: shapes takes a list such as [(4, 3, 8)]") from None
        self.params = tuple(map(dict, [params] if isinstance(params, Mapping) else params))
        self.implementations: dict[str, Implementation] = {}
        created_ops.append(self)

    def implementation(
        self,
        name: str,
        *,
        devices: str | Iterable[str] | None = None,
        dtypes: object = None,
        requires: str | Iterable[str] = (),
        lazy: bool = False,
        third_party: bool = False,
    ) -> Callable[[AnyFunction], AnyFunction]:
        """Register the decorated function, and return it unchanged.

        Args:
            name: What suites and results call it.
            devices: The device types it runs on, such as "cpu". Default: all.
            dtypes: The dtypes it takes, as names or torch dtypes. Default: all.
            requires: Packages it imports. Without one of them it is skipped.
            lazy: The function takes no arguments and returns the implementation. It is called
                once in each worker, before any timing: the place for builds and imports.
            third_party: It is reported, but never sets the exit code.
        """
        _require_name("an implementation", name)

        def register(function: AnyFunction) -> AnyFunction:
            if name in self.implementations:
                raise ValueError(f"op {self.name!r} already has an implementation {name!r}")
            self.implementations[name] = Implementation(
                name,
                function,
                devices=None if devices is None else _names(devices),
                dtypes=None if dtypes is None else tuple(map(dtype_name, _names(dtypes))),
                requires=_names(requires),
                lazy=lazy,
                third_party=third_party,
            )
            return function

        return register

    def __repr__(self) -> str:
        return f"Op({self.name!r}, implementations={list(self.implementations)})"


def keyword_names(function: Function) -> tuple[frozenset[str], bool]:
    """The keywords that `function` names, and whether it may take others too."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        return frozenset(), True
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return (
        frozenset(parameter.name for parameter in parameters if parameter.kind in named),
        any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters),
    )


def _require_name(owner: str, name: object) -> None:
    if not isinstance(name, str) or not name.strip():
        raise TypeError(f"{owner} needs a name as its first argument, not {name!r}")


def _names(given: object) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(map(str, given)) if several else (str(given),)  # type: ignore[call-overload]


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:
        return False
