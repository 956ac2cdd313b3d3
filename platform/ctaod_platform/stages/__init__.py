"""Cached stages. Each is named by a hash of all that determines it, and built once.

dataset index -> corrupted shards -> source model -> source statistics -> trials -> report
"""

from typing import Any

from ctaod_core.hashing import content_key

# Raise a stage's number when the same inputs would give another result. Later stages hash its key.
BEHAVIOUR_VERSIONS = {
    "annotations": 1,
    "index": 1,
    "scenes": 1,
    "shard": 1,
    "model": 2,
    "statistics": 3,
    "trial": 2,
    "draws": 1,
    "study": 1,
}


def stage_key(stage: str, *inputs: Any) -> str:
    return content_key(stage, BEHAVIOUR_VERSIONS[stage], *inputs)
