// The l2 projection of a sorted float row, with almost no branch that depends on the data.
//
// Blocks end at the corners of the concave hull of the targets' running sum. Sweeps drop every
// point that is no corner beside its neighbours, with nothing to mispredict, where solver.h misses
// a branch for most blocks. The sums are in fixed point, so their differences are exact.
#pragma once

#include <bit>
#include <cmath>
#include <tuple>

#include "plan.h"
#include "tensors.h"

namespace gradmark::sorting {

template <bool kRank>
class Hull {
 public:
  Hull(double strength, int64_t length, int64_t most_rows)
      : length_(length),
        strength_(strength),
        targets_(scratch<double>(length * most_rows)),
        places_(scratch<double>(length * most_rows + kSpare)),
        sums_(scratch<int64_t>(length * most_rows + kSpare)) {}

  // False, with nothing done, if fixed point cannot hold these rows more finely than float needs.
  // Short rows go through as one series, so that a sweep's end is mispredicted once for them all.
  bool project(const float* ordered, int64_t rows, double sign, float* output, int32_t* plan) {
    // Targets are in steps: what one position adds to them. Each row's lie wholly below the last's.
    const int32_t length = length_;
    const int64_t total = rows * length;
    const double scale = kRank ? 1 / strength_ : strength_;
    double widest = 0;
    for (int64_t at = 0; at < total; at += length) {
      const double spread = std::abs(double(ordered[at + length - 1]) - ordered[at]);
      if (!std::isfinite(spread)) return false;
      widest = std::max(widest, spread);
    }
    const double drop = std::ceil(widest * scale) + length + 1;
    const double room = std::min(0x1p50, 0x1p62 / total) / (drop * rows);
    if (!(room * std::max(length * 0x1p-15, 1.0) >= 0x1p27)) return false;
    // A power of two, so that round numbers stay exact and equal neighbours do pool.
    const double quanta = std::bit_cast<double>(std::bit_cast<uint64_t>(room) >> 52 << 52);
    double* __restrict targets = targets_.get();
    for (int64_t row = 0, at = 0; row < rows; ++row, at += length) {
      const double origin = ordered[at], base = kRounder - row * drop * quanta;
      for (int32_t i = 0; i < length; ++i) {
        targets[at + i] = ((ordered[at + i] - origin) * scale + (kRank ? i : -i)) * quanta + base;
      }
    }

    const int64_t blocks = find_corners(total);
    const double* places = places_.get();
    int64_t* sums = sums_.get();  // from here on, the bits of each block's mean
    for (int64_t block = 0; block < blocks; ++block) {
      const double rise = sums[block + 1] - sums[block];
      sums[block] = std::bit_cast<int64_t>(rise / (places[block + 1] - places[block]));
    }
    scatter(0, blocks, plan, [=](int64_t block) {
      return std::pair(int64_t(places[block]), ~plan[int64_t(places[block])]);
    });
    const double unit = 1 / (kRank ? quanta : quanta * strength_);
    int64_t block = -1;
    const auto shift_at = [&](int64_t i) {
      block += uint32_t(plan[i]) >> 31;
      return (targets[i] - kRounder - std::bit_cast<double>(sums[block])) * unit;
    };
    if constexpr (kRank) {
      for (int64_t at = 0; at < total; at += length) {
        scatter(at, at + length, output + at, [&, rank = double(length)](int64_t i) mutable {
          return std::pair(index_of(plan[i]), float(rank-- + shift_at(i)));
        });
      }
    } else {
      for (int64_t i = 0; i < total; ++i) output[i] = sign * (ordered[i] - shift_at(i));
    }
    return true;
  }

 private:
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  static constexpr double kRounder = 0x1.8p52;

  static constexpr int kSpare = kLanes<double> + 2;  // the last corner, and a vector's overhang
  using Doubles = Vector<double>;
  using Wholes = Vector<int64_t>;

  // By halves, each laid into a double's mantissa. AVX2 has no instruction for it.
  static GRADMARK_INLINE Doubles to_doubles(Wholes wholes) {
#if defined(__AVX512DQ__) || defined(__aarch64__)
    return __builtin_convertvector(wholes, Doubles);
#else
    const auto bits = (Vector<uint64_t>)wholes;
    const auto high = (Doubles)(bits >> 32 ^ 0x4530000080000000);
    const auto low = (Doubles)((bits & 0xffffffff) | 0x4330000000000000);
    return high - (0x1p84 + 0x1p63 + 0x1p52) + low;
#endif
  }

  // Returns the number of blocks. Every point is stored, and the cursor moves on only past corners.
  int64_t find_corners(const int64_t length) {
    const double* targets = targets_.get();
    double* places = places_.get();
    int64_t* sums = sums_.get();
    int64_t count = 0, sum = 0, previous = INT64_MAX;
    double place = 0;
    reading_ahead(
        0, length,
        [=](int64_t i) {
          return std::bit_cast<int64_t>(targets[i]) - std::bit_cast<int64_t>(kRounder);
        },
        [&](int64_t, int64_t target) {
          places[count] = place++, sums[count] = sum;
          count += previous > target;
          sum += target, previous = target;
        });
    std::fill_n(places + count, kSpare, length), std::fill_n(sums + count, kSpare, sum);

    // Sweeps go on while they pay. What they leave seldom pools, so the scan is easy to predict.
    for (int64_t before = INT32_MAX; (before - count) * 16 > count;) {
      before = std::exchange(count, sweep(count));
      if (count == before) return count;
    }
    int64_t top = 0;
    for (int64_t i = 1; i <= count; ++i) {
      while (top > 0 && double(sums[top] - sums[top - 1]) * (places[i] - places[top]) <=
                            double(sums[i] - sums[top]) * (places[top] - places[top - 1])) {
        --top;
      }
      ++top, places[top] = places[i], sums[top] = sums[i];
    }
    return top;
  }

  // Whole vectors test the points, so that the scalar loop has only to move them.
  int64_t sweep(const int64_t count) {
    constexpr int64_t kRun = 256;
    double* places = places_.get();
    int64_t* sums = sums_.get();
    int64_t kept = 1, is_corner[kRun];  // as a comparison gives it: -1 or 0
    for (int64_t begin = 1; begin < count; begin += kRun) {
      const int64_t size = std::min(kRun, count - begin);
      for (int64_t i = 0, at = begin; i < size; i += kLanes<double>, at += kLanes<double>) {
        const Wholes sum = load(sums + at);
        const Doubles place = load(places + at);
        store(is_corner + i,
              to_doubles(sum - load(sums + at - 1)) * (load(places + at + 1) - place) >
                  to_doubles(load(sums + at + 1) - sum) * (place - load(places + at - 1)));
      }
      reading_ahead(
          begin, begin + size,
          [&](int64_t i) { return std::tuple(places[i], sums[i], is_corner[i - begin]); },
          [&](int64_t, auto point) {
            places[kept] = get<0>(point), sums[kept] = get<1>(point);
            kept -= get<2>(point);
          });
    }
    places[kept] = places[count], sums[kept] = sums[count];
    return kept;
  }

  int64_t length_;
  double strength_;
  std::unique_ptr<double[]> targets_, places_;  // places and sums: of the corners
  std::unique_ptr<int64_t[]> sums_;
};

}  // namespace gradmark::sorting
