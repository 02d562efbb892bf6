// exp on whole vectors of doubles. The scalar one is a call that costs more than the solver.
#pragma once

#include <cstdint>

#include "lanes.h"

namespace gradmark::sorting {

// In place, for exponents of at most 0. What would be subnormal, and so slow, becomes 0.
inline void exponentiate(double* exponents, int64_t count) {
  for_each_vector<double>(0, count, [=](auto lanes) {
    const Doubles given = lanes.of(exponents), x = given < -708 ? splat(-708.0) : given;
    // exp(x) = 2^n exp(r), with |r| <= ln(2)/2. Adding 1.5 · 2^52 rounds, and leaves n in the low
    // bits. ln 2 comes in two parts, so that r stays exact.
    const Doubles shifted = x * 1.4426950408889634 + 0x1.8p52, n = shifted - 0x1.8p52;
    const Doubles r = x - n * 0x1.62e42fee00000p-1 - n * 0x1.a39ef35793c76p-33;
    double factorial = 6227020800;  // 13!
    Doubles series = splat(1 / factorial);
#pragma GCC unroll 13
    for (int term = 13; term > 0; --term) series = series * r + 1 / (factorial /= term);
    const Doubles power = (Doubles)(((Vector<uint64_t>)shifted + 1023) << 52);
    lanes.set(exponents, given < -708 ? Doubles{} : series * power);
  });
}

}  // namespace gradmark::sorting
