"""`--shard K/N`: every machine of a CI matrix works out the same split."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace

from gradmark.model.case import Case, by_point
from gradmark.model.errors import GradmarkError
from gradmark.model.records import Shard

# CI pipeline ids, which separate two sharded runs of one commit.
_PIPELINE_IDS = ("GITHUB_RUN_ID", "CI_PIPELINE_ID", "BUILDKITE_BUILD_ID", "SLURM_ARRAY_JOB_ID")


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise GradmarkError(f"--shard takes K/N, with K from 1 to N, not {text!r}")
    return Shard(int(match[1]), int(match[2]))


def take_shard(cases: Sequence[Case], shard: Shard, commit: str | None) -> tuple[list[Case], Shard]:
    """The shard's cases, and the shard with its key. Whole points are assigned round-robin."""
    groups = by_point(cases)
    whole = ([point.id for point in groups], shard.count, commit, *map(os.getenv, _PIPELINE_IDS))
    share = list(groups.values())[shard.index - 1 :: shard.count]
    key = hashlib.sha256(repr(whole).encode()).hexdigest()[:12]
    return [case for group in share for case in group], replace(shard, key=key)
