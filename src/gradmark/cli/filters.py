"""The options that narrow a command to some of its cases."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from gradmark.config.filters import Selection
from gradmark.model.axes import AXES


def _filter(*names: str, metavar: str, help: str) -> Any:
    return Option(*names, metavar=metavar, help=f"{help} May repeat.")


Ops = Annotated[list[str] | None, _filter("--op", metavar="NAME", help="Only this op; * matches.")]
Implementations = Annotated[
    list[str] | None,
    _filter("--implementation", "-i", metavar="NAME", help="Only this implementation."),
]
_OPTIONS = {
    "op": Ops,
    "implementation": Implementations,
    **{
        axis.name: Annotated[
            list[str] | None,
            _filter(axis.flag, metavar=axis.metavar, help=f"Only this {axis.noun}."),
        ]
        for axis in AXES
    },
    "param": Annotated[
        list[str] | None,
        _filter("--param", metavar="NAME=VALUE", help="Only this value of a param."),
    ],
}
EVERYTHING = Selection()


def with_filters(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command one option for each filter, in place of its `selection` argument."""

    @functools.wraps(command)
    def filtered(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _OPTIONS}
        axes = {axis.name: given[axis.name] for axis in AXES if given[axis.name]}
        selection = Selection(given["op"], given["implementation"], given["param"], axes)
        command(selection=selection, **arguments)

    parameters = []
    for each in inspect.signature(command).parameters.values():
        if each.name == "selection":
            parameters += [
                each.replace(name=name, default=None, annotation=option)
                for name, option in _OPTIONS.items()
            ]
        else:
            parameters.append(each)
    filtered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    filtered.__annotations__ = {each.name: each.annotation for each in parameters}
    return filtered
