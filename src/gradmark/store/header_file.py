"""run.json, which holds a run's header and the version of its format."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from gradmark.model.aliases import Aliases
from gradmark.model.axes import NEWEST_FORMAT
from gradmark.model.environment import Environment
from gradmark.model.errors import GradmarkError
from gradmark.model.records import RunHeader, Shard
from gradmark.store.damage import reading

HEADER = "run.json"


class _StoredShard(BaseModel):
    index: int
    count: int
    key: str = ""


class _StoredHeader(BaseModel):
    run_id: str
    started: datetime
    suites: tuple[str, ...]
    commit: str | None
    dirty: bool | None
    environment: dict[str, str]
    code: str | None = None
    shard: _StoredShard | None = None
    dims: dict[str, tuple[str, ...]] = {}
    thresholds: dict[str, Annotated[float, Field(gt=0)]] = {}
    branch: str | None = None
    op_aliases: dict[str, str] = {}
    implementation_aliases: dict[str, dict[str, str]] = {}
    generation: int | None = None
    sequence: int = 0


def header_text(header: RunHeader, format_version: int) -> str:
    shard = header.shard
    fields: dict[str, object] = {
        "format_version": format_version,
        "run_id": header.run_id,
        "started": header.started.isoformat(),
        "suites": header.suites,
        "commit": header.commit,
        "dirty": header.dirty,
        "environment": header.environment.to_json(),
        "code": header.source_digest,
        "shard": shard and {"index": shard.index, "count": shard.count, "key": shard.key},
    }
    fields |= {} if header.branch is None else {"branch": header.branch}
    extras = {
        "dims": header.dims,
        "thresholds": header.thresholds,
        "op_aliases": header.aliases.ops,
        "implementation_aliases": header.aliases.implementations,
        "generation": header.generation,
        "sequence": header.sequence,
    }
    fields |= {name: value for name, value in extras.items() if value}
    return json.dumps(fields, indent=2) + "\n"


def read_header(folder: Path) -> RunHeader:
    with reading(folder):
        fields = json.loads((folder / HEADER).read_bytes())
        if fields["format_version"] not in range(1, NEWEST_FORMAT + 1):
            raise GradmarkError(
                f"{folder} has format version {fields['format_version']!s:.20}, and this "
                f"gradmark reads up to version {NEWEST_FORMAT}; upgrade gradmark to read it"
            )
        stored = _StoredHeader.model_validate_json(json.dumps(fields))
        shard = stored.shard
        return RunHeader(
            run_id=stored.run_id,
            started=stored.started.astimezone(UTC),
            suites=stored.suites,
            commit=stored.commit,
            dirty=stored.dirty,
            environment=Environment(stored.environment),
            source_digest=stored.code,
            shard=Shard(shard.index, shard.count, shard.key) if shard else None,
            dims=stored.dims,
            thresholds=stored.thresholds,
            branch=stored.branch,
            aliases=Aliases(stored.op_aliases, stored.implementation_aliases),
            generation=stored.generation,
            sequence=stored.sequence,
        )
