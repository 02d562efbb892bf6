// The l2 projection of a sorted float row, with almost no branch that depends on the data.
//
// Blocks end at the corners of the concave hull of the targets' running sum. Sweeps drop every
// point that is no corner beside its neighbours, with nothing to mispredict, where solver.h misses
// a branch for most blocks. The sums are in fixed point, so their differences are exact.
#pragma once

#include <bit>
#include <cmath>

#include "gradients.h"
#include "tensors.h"

namespace gradmark::sorting {

template <bool kRank>
class Hull {
 public:
  Hull(double strength, int64_t length, int64_t most_rows)
      : length_(length),
        strength_(strength),
        targets_(scratch<double>(length * most_rows)),
        corners_(scratch<Corner>(length * most_rows + 1)) {}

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
    Corner* corners = corners_.get();
    for (int64_t block = 0; block < blocks; ++block) {
      const Corner from = corners[block], to = corners[block + 1];
      plan[from.place] = ~plan[from.place];
      const double mean = double(to.sum - from.sum) / (to.place - from.place);
      corners[block].sum = std::bit_cast<int64_t>(mean);
    }
    const double unit = 1 / (kRank ? quanta : quanta * strength_);
    for (int64_t at = 0, block = -1; at < total; at += length) {
      double rank = length;
      for (int64_t i = at; i < at + length; ++i, --rank) {
        block += uint32_t(plan[i]) >> 31;
        const double excess = targets[i] - kRounder - std::bit_cast<double>(corners[block].sum);
        if constexpr (kRank) {
          output[at + index_of(plan[i])] = rank + excess * unit;
        } else {
          output[i] = sign * (ordered[i] - excess * unit);
        }
      }
    }
    return true;
  }

 private:
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  static constexpr double kRounder = 0x1.8p52;

  struct Corner {
    int64_t place, sum;  // once the corners are found, `sum` holds the bits of its block's mean
  };

  static bool is_corner(Corner before, Corner here, Corner after) {
    return double(here.sum - before.sum) * double(after.place - here.place) >
           double(after.sum - here.sum) * double(here.place - before.place);
  }

  // Returns the number of blocks. Every point is stored, and the cursor moves on only past corners.
  int64_t find_corners(const int64_t length) {
    const double* targets = targets_.get();
    Corner* corners = corners_.get();
    int64_t count = 0, sum = 0, previous = INT64_MAX;
    for (int64_t i = 0; i < length; ++i) {
      const int64_t target = std::bit_cast<int64_t>(targets[i]) - std::bit_cast<int64_t>(kRounder);
      corners[count] = {i, sum};
      count += previous > target;
      sum += target, previous = target;
    }
    corners[count] = {length, sum};

    for (int64_t before = length; count > 2 && (before - count) * 10 > count;) {
      before = std::exchange(count, 1);
      Corner left = corners[0], here = corners[1];
      for (int64_t i = 1; i < before; ++i) {
        const Corner right = corners[i + 1];
        corners[count] = here;
        count += is_corner(left, here, right);
        left = here, here = right;
      }
      corners[count] = here;
    }

    // What is left seldom pools, so this scan's branch is easy to predict.
    int64_t top = 0;
    for (int64_t i = 1; i <= count; ++i) {
      const Corner next = corners[i];
      while (top > 0 && !is_corner(corners[top - 1], corners[top], next)) --top;
      corners[++top] = next;
    }
    return top;
  }

  int64_t length_;
  double strength_;
  std::unique_ptr<double[]> targets_;
  std::unique_ptr<Corner[]> corners_;
};

}  // namespace gradmark::sorting
