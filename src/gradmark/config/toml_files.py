"""Reads and validates a user's TOML file, with clear messages for its mistakes."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gradmark.model.errors import GradmarkError, unknown
from gradmark.system.text import decode_file

MAX_FILE_BYTES = 2**20
MAX_PROBLEMS = 20  # shown at once
MAX_KEY_PARTS = 100
Model = TypeVar("Model", bound=BaseModel)


class Table(BaseModel):
    """A TOML table whose keys are known, in any letter case and with - or _."""

    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, table: object) -> object:
        if not isinstance(table, dict):
            raise ValueError(f"expected a table, not {table!r:.60}")
        matched = {}
        for key, value in table.items():
            name = key.casefold().replace("-", "_")
            if name not in cls.model_fields:
                raise ValueError(unknown("key", key, cls.model_fields))
            if name in matched:
                raise ValueError(f"the key {name!r} is given twice")
            matched[name] = value
        return matched


def read_toml(path: Path, label: str) -> dict[str, Any]:
    text = ""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise GradmarkError(f"{label}: larger than the limit of 1 MiB")
        text = decode_file(data)
        # tomllib takes quadratic time and memory over a key of very many parts.
        if any(key.count(".") > MAX_KEY_PARTS for key in re.findall(r"(?m)^[^=#,\n]*", text)):
            raise GradmarkError(f"{label}: a key has more than {MAX_KEY_PARTS} parts")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise GradmarkError(f"{label}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise GradmarkError(f"{label}: line {line} is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        # The line is quoted, so that invisible characters such as a no-break space show.
        place = re.search(r"at line (\d+)", str(error))
        lines = text.splitlines()[int(place[1]) - 1 :] if place else []
        quote = f": {lines[0][:80]!r}" if lines else ""
        raise GradmarkError(f"{label}: not valid TOML: {error}{quote}") from None
    except RecursionError:
        raise GradmarkError(f"{label}: values are nested too deeply") from None


def validate(model: type[Model], table: object, label: str) -> Model:
    try:
        return model.model_validate(table)
    except ValidationError as error:
        lines = []
        for problem in error.errors()[:MAX_PROBLEMS]:
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "missing":
                message = "this key is required"
            elif problem["type"] != "value_error":
                message = f"{message[0].lower()}{message[1:]}, not {problem['input']!r:.60}"
            lines.append(": ".join([label, *_place(problem["loc"]), message]))
        raise GradmarkError("\n".join(lines)) from None


def _place(location: Iterable[int | str]) -> list[str]:
    """("sweep", 0, "shape", 2) reads as "sweep 1: shape"; the message shows the value."""
    place: list[str] = []
    for step in location:
        if isinstance(step, str):
            place.append(step)
        elif place[-1] == "sweep":
            place[-1] += f" {step + 1}"
    return place
