// The upper tail of the normal distribution for t >= 0, accurate relative to its own size.
#pragma once

#include <cmath>

#include "simd.h"

namespace gradmark::surrogate {

inline Vector<double> upper_tail(Vector<double> t) {
  for (int lane = 0; lane < kLanes<double>; ++lane) t[lane] = 0.5 * std::erfc(t[lane] * M_SQRT1_2);
  return t;
}

template <class... Terms>
GRADMARK_INLINE Vector<float> polynomial(Vector<float> x, float highest, Terms... terms) {
  Vector<float> sum = splat(highest);
  ((sum = sum * x + terms), ...);
  return sum;
}

GRADMARK_INLINE Vector<float> upper_tail(Vector<float> t) {
  using Floats = Vector<float>;
  constexpr float kFar = 12.9f;  // beyond it the tail is subnormal, which is slow, so 0 stands in
  const Floats near = t > kFar ? splat(kFar) : t;  // a NaN stays one

  // exp(-t²/2) = 2^n exp(r), with |r| <= ln(2)/2. Adding 1.5 · 2^23 rounds, and leaves n in the
  // low bits. ln 2 comes in two parts, so that r stays exact.
  const Floats exponent = -0.5f * near * near;
  const Floats shifted = exponent * 1.44269504f + 12582912.f, n = shifted - 12582912.f;
  const Floats r = exponent - n * 0.693359375f + n * 2.12194440e-4f;
  const Floats power = (Floats)(((Vector<uint32_t>)shifted + 127) << 23);
  const Floats series = polynomial(r, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f);

  // tail · exp(t²/2) is smooth in u. This least-squares fit has a relative error of 4e-8.
  const Floats u = 1 / (1 + 0.25f * near);
  const Floats fit =
      polynomial(u, 0.0189811904f, -0.0754055902f, 0.0803238302f, -0.00851908419f, 0.0424247347f,
                 0.0712271184f, 0.0771672279f, 0.0944404304f, 0.0996186063f, 0.0997415632f);
  return t > kFar ? Floats{} : fit * u * series * power;
}

}  // namespace gradmark::surrogate
