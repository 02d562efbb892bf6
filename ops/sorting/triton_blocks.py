"""blocks.py in Triton. A block is a tuple: its start, its count, and two fields of its kind."""

import triton.language as tl

from .._common.triton_launch import jit


@jit
def difference(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Equal infinities are a tie like any other."""
    return tl.where(first == second, 0.0, first - second)


@jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    """A float64 argument comes as an integer, since Triton would round it to float32."""
    return tl.cast(tl.cast(bits, tl.int64), tl.float64, bitcast=True)


@jit
def finite_or_zero(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@jit
def own_fields(
    values: tl.tensor, quantum: tl.tensor, rank: tl.constexpr, entropic: tl.constexpr
) -> tl.tensor:
    """Of blocks of one element."""
    if rank or entropic:
        first, second = values, tl.full(values.shape, 1.0 if rank and entropic else 0.0, tl.float64)
    else:
        exact = (finite_or_zero(values) / quantum).to(tl.int64).to(tl.float64) * quantum
        first, second = exact * 2.0**-32, values - exact
    return first, second


@jit
def violates(
    left: tl.tensor,
    right: tl.tensor,
    inverse: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
) -> tl.tensor:
    if rank and entropic:
        mass = _mass_from(left, right, inverse)
        found = mass * _ranks(left, length) >= left[3] * _ranks(right, length)
    elif rank:
        found = _total_from(left, right, inverse) * left[1] - left[3] * right[1] >= 0
    elif entropic:
        rise = difference(right[2], left[2]) + (_lift(right, inverse) - _lift(left, inverse))
        found = rise >= left[1] * inverse
    else:
        found = difference(_mean(right), _mean(left)) >= (left[1] + right[1]) / 2 * inverse
    return found


@jit
def pooled(
    left: tl.tensor,
    right: tl.tensor,
    inverse: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
) -> tl.tensor:
    count = left[1] + right[1]
    if rank and entropic:
        first, second = left[2], left[3] + _mass_from(left, right, inverse)
    elif rank:
        first, second = left[2], left[3] + _total_from(left, right, inverse)
    elif entropic:
        first = tl.minimum(left[2], right[2])
        a, b = left[3] + difference(first, left[2]), right[3] + difference(first, right[2])
        deficit = (left[1] * _expm1(a) + right[1] * _expm1(b)) / count
        mean = (left[1] * tl.exp(a) + right[1] * tl.exp(b)) / count
        second = tl.where(deficit > -0.5, _log1p(deficit), tl.log(mean))
    else:
        first, second = left[2] + right[2], left[3] + right[3]
    return left[0], count, first, second


@jit
def either(condition: tl.tensor, chosen: tl.tensor, other: tl.tensor) -> tl.tensor:
    return (
        tl.where(condition, chosen[0], other[0]),
        tl.where(condition, chosen[1], other[1]),
        tl.where(condition, chosen[2], other[2]),
        tl.where(condition, chosen[3], other[3]),
    )


@jit
def result_of(
    block: tl.tensor,
    position: tl.tensor,
    value: tl.tensor,
    inverse: tl.tensor,
    length: tl.tensor,
    rank: tl.constexpr,
    entropic: tl.constexpr,
) -> tl.tensor:
    offset = position.to(tl.float64) - block[0]
    if rank and entropic:
        result = tl.exp(difference(value, block[2]) * inverse) * _ranks(block, length) / block[3]
    elif rank:
        result = length - block[0] - block[3] / block[1] + difference(value, block[2]) * inverse
    elif entropic:
        result = block[2] + _lift(block, inverse) + offset * inverse
    else:
        result = _mean(block) + (offset - (block[1] - 1) / 2) * inverse
    return result


@jit
def _mean(block: tl.tensor) -> tl.tensor:
    return block[2] / block[1] * 2.0**32 + block[3] / block[1]


@jit
def _total_from(left: tl.tensor, right: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    return right[3] + (difference(right[2], left[2]) * inverse + left[1]) * right[1]


@jit
def _mass_from(left: tl.tensor, right: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    return right[3] * tl.exp(difference(right[2], left[2]) * inverse)


@jit
def _ranks(block: tl.tensor, length: tl.tensor) -> tl.tensor:
    return block[1] * (length - block[0] - (block[1] - 1) / 2)


@jit
def _lift(block: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    count = block[1]
    series = _log_mean_decay(count * inverse) - _log_mean_decay(inverse)
    direct = tl.log(_expm1(-count * inverse) / (count * _expm1(-inverse)))
    return tl.where(count == 1, 0.0, tl.where(count * inverse < 0.1, series, direct) - block[3])


@jit
def _log_mean_decay(t: tl.tensor) -> tl.tensor:
    square = t * t  # whole numbers alone, since Triton may round other constants to float32
    return square / 24 * (1 - square / 120 * (1 - square / 63 * (1 - square * 3 / 160))) - t / 2


@jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """Kahan's way, in which the rounding of exp cancels. The interpreter has no expm1."""
    power = tl.exp(x)
    return tl.where(power == 1, x, tl.where(x < -1, power - 1, (power - 1) * x / tl.log(power)))


@jit
def _log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(1 + x == 1, x, tl.log(1 + x) * x / ((1 + x) - 1))
