// The backward of one row, with its order and blocks held fixed.
//
// A row's plan lists its elements' indices in solving order. The first of a block is complemented.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "simd.h"
#include "solver.h"

namespace gradmark::sorting {

inline int32_t index_of(int32_t entry) { return entry ^ (entry >> 31); }

// Calls add(position, index) over a block, then finish(begin, end), block after block.
template <class Add, class Finish>
void for_each_block(const int32_t* plan, int64_t length, Add add, Finish finish) {
  for (int64_t begin = 0, end = 0; begin < length; begin = end) {
    do {
      add(end, index_of(plan[end]));
    } while (++end < length && plan[end] >= 0);
    finish(begin, end);
  }
}

using TotalAndCount = Vector<double, 2>;

// l2: a rank's is (g - the block's mean of g) / strength, and a sort's is that mean. Blocks are
// followed by masks and counters, because a loop for each would mispredict its every end.
template <bool kRank, class T>
void quadratic_gradient(const T* cotangent, const int32_t* plan, int64_t length, double scale,
                        TotalAndCount* blocks, T* gradient) {
  using Bits = Vector<int64_t, 2>;
  static constexpr Bits kKept[2] = {{-1, -1}, {0, 0}};
  TotalAndCount running{};
  int64_t block = -1;
  for (int64_t i = 0; i < length; ++i) {
    const bool is_first = plan[i] < 0;
    const TotalAndCount term{double(cotangent[kRank ? index_of(plan[i]) : i]), 1};
    running = (TotalAndCount)((Bits)running & kKept[is_first]) + term;
    blocks[block += is_first] = running;
  }
  for (; block >= 0; --block) blocks[block][0] /= blocks[block][1];
  for (int64_t i = 0; i < length; ++i) {
    const int32_t index = index_of(plan[i]);
    const double mean = blocks[block += plan[i] < 0][0];
    gradient[index] = kRank ? (cotangent[index] - mean) * scale : mean;
  }
}

// r (g - the r-weighted mean of g) / strength, with r the ranks.
template <class T>
void entropic_rank_gradient(const T* cotangent, const T* ranks, const int32_t* plan, int64_t length,
                            double scale, T* gradient) {
  // Relative to the block's first cotangent, so that a lone element gets exactly 0.
  double first = cotangent[index_of(plan[0])], total = 0, weights = 0;
  for_each_block(
      plan, length,
      [&](int64_t, int32_t index) {
        total += ranks[index] * (cotangent[index] - first);
        weights += ranks[index];
      },
      [&](int64_t begin, int64_t end) {
        const double mean = first + total / weights;
        for (int64_t position = begin; position < end; ++position) {
          const int32_t index = index_of(plan[position]);
          gradient[index] = ranks[index] * (cotangent[index] - mean) * scale;
        }
        total = weights = 0;
        if (end < length) first = cotangent[index_of(plan[end])];
      });
}

// The block's cotangent, shared out by the softmax of -sign * values. `weights` is scratch.
template <class T>
void entropic_sort_gradient(const T* cotangent, const T* values, const int32_t* plan,
                            int64_t length, double sign, double* weights, T* gradient) {
  double total = 0, lowest = INFINITY;
  for_each_block(
      plan, length,
      [&](int64_t position, int32_t index) {
        total += cotangent[position];
        weights[position] = sign * values[index];
        lowest = std::min(lowest, weights[position]);
      },
      [&](int64_t begin, int64_t end) {
        double mass = 0;
        for (int64_t position = begin; position < end; ++position) {
          const double exponent = difference(lowest, weights[position]);
          mass += weights[position] = exponent == 0 ? 1 : std::exp(exponent);
        }
        const double share = total / mass;
        for (int64_t position = begin; position < end; ++position) {
          gradient[index_of(plan[position])] = weights[position] * share;
        }
        total = 0;
        lowest = INFINITY;
      });
}

}  // namespace gradmark::sorting
