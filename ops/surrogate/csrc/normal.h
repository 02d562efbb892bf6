// The upper tail of the normal distribution, accurate relative to its own size.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

namespace gradmark::surrogate {

inline double upper_tail(double t) { return 0.5 * std::erfc(t * M_SQRT1_2); }

// For t >= 0. The library's erfc and exp are calls, which would keep the loop from vectorising.
inline float upper_tail(float t) {
  constexpr float kFar = 12.9f;  // beyond it the tail is subnormal, which is slow, so 0 stands in
  const float near = t < kFar ? t : kFar;

  // exp(-t²/2) = 2^n exp(r), with |r| <= ln(2)/2. ln 2 comes in two parts, so that r stays exact.
  const float exponent = -0.5f * near * near;
  const int32_t n = static_cast<int32_t>(exponent * 1.44269504f - 0.5f);
  const float r = exponent - n * 0.693359375f + n * 2.12194440e-4f;
  float series = 1.f / 5040;
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) {
    series = series * r + term;
  }

  // tail * exp(t²/2) is smooth in u. This least-squares fit has a relative error of 4e-8.
  const float u = 1 / (1 + 0.25f * near);
  float fit = 0.0189811904f;
  for (const float term :
       {-0.0754055902f, 0.0803238302f, -0.00851908419f, 0.0424247347f, 0.0712271184f, 0.0771672279f,
        0.0944404304f, 0.0996186063f, 0.0997415632f}) {
    fit = fit * u + term;
  }
  const float tail = fit * u * series * std::bit_cast<float>((n + 127) << 23);
  return t < kFar ? tail : (t >= kFar ? 0 : t);  // a NaN stays one
}

}  // namespace gradmark::surrogate
