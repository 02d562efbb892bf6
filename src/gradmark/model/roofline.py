"""How near a case comes to what its machine can do (Williams, Waterman and Patterson, 2009)."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["memory", "compute"]
TF32 = "tf32"  # in place of a dtype
IMPLAUSIBLE = 3.0  # an efficiency that no error in the ceilings explains
_SMALLEST_SET = 2**16  # bytes; a smaller copy would measure only the cost of calling it
_LARGEST_SET = 2**28  # bytes; beyond every cache


@dataclass(frozen=True)
class Work:
    """The least that one forward and one backward must do."""

    traffic_bytes: int
    flops: int | None
    dtype: str = "float32"  # in which its products are computed

    @property
    def working_set(self) -> int:
        """The power of two at which its bandwidth is measured: rounded down, to the faster side."""
        clamped = min(max(self.traffic_bytes, _SMALLEST_SET), _LARGEST_SET)
        return 1 << (clamped.bit_length() - 1)


def least_time(
    traffic_bytes: int | None, bandwidth: float | None, flops: int | None, throughput: float | None
) -> tuple[float, Limit] | None:
    """The seconds that the ceilings allow, and the one that binds."""
    if traffic_bytes is None or not bandwidth:
        return None
    moving, computing = traffic_bytes / bandwidth, flops / throughput if flops and throughput else 0
    return (computing, "compute") if computing > moving else (moving, "memory")
