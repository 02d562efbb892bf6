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

using TotalAndWeight = Vector<double, 2>;

// A rank's is r (g - the block's r-weighted mean of g) / strength, with r the ranks for kl and 1
// for l2. An l2 sort's is the mean itself. Blocks are followed by masks and counters, because a
// loop for each would mispredict its every end.
template <bool kRank, bool kWeighted, class T>
void mean_gradient(const T* cotangent, const T* ranks, const int32_t* plan, int64_t length,
                   double scale, TotalAndWeight* blocks, T* gradient) {
  const auto weight = [=](int64_t index) { return kWeighted ? double(ranks[index]) : 1.0; };
  const auto result = [=](int64_t index, double mean, double weights) {
    if (!kRank) return mean;
    // r g / r may round, and a lone element must get exactly 0.
    const double factor = kWeighted ? weight(index) * (weight(index) != weights) : 1.0;
    return factor * (cotangent[index] - mean) * scale;
  };
  int32_t marks = 0;
  for (int64_t i = 1; i < length; ++i) marks |= plan[i];
  if (marks >= 0) {  // one block, in which order does not matter: no gather, and no scatter
    double total = 0, weights = 0;
#pragma omp simd reduction(+ : total, weights)
    for (int64_t i = 0; i < length; ++i) total += weight(i) * cotangent[i], weights += weight(i);
    for (int64_t i = 0; i < length; ++i) gradient[i] = result(i, total / weights, weights);
    return;
  }
  using Bits = Vector<int64_t, 2>;
  static constexpr Bits kKept[2] = {{-1, -1}, {0, 0}};
  TotalAndWeight running{};
  int64_t block = -1;
  for (int64_t i = 0; i < length; ++i) {
    const bool is_first = plan[i] < 0;
    const int64_t at = kRank ? index_of(plan[i]) : i;
    const TotalAndWeight term{weight(at) * cotangent[at], weight(at)};
    running = (TotalAndWeight)((Bits)running & kKept[is_first]) + term;
    blocks[block += is_first] = running;
  }
  for (; block >= 0; --block) blocks[block][0] /= blocks[block][1];
  for (int64_t i = 0; i < length; ++i) {
    block += plan[i] < 0;
    gradient[index_of(plan[i])] = result(index_of(plan[i]), blocks[block][0], blocks[block][1]);
  }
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
