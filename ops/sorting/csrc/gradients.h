// The backward of one row, with its order and blocks held fixed.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "lanes.h"
#include "plan.h"
#include "solver.h"
#include "tensors.h"

namespace gradmark::sorting {

constexpr double kShrinkBy = 0x1p-84;

// Whether a row of cotangents might overflow its weighted sums. If so, `shrunk` gets a copy.
template <class T>
bool shrink_if_large(const T* row, int64_t length, std::vector<T>& shrunk) {
  int64_t large = 0;
  for (int64_t i = 0; sizeof(T) == 8 && i < length; ++i) large += std::abs(row[i]) > 0x1p940;
  if (large) shrunk.assign(row, row + length);
  for (int64_t i = 0; large && i < length; ++i) shrunk[i] *= kShrinkBy;
  return large;
}

using TotalAndWeight = Vector<double, 2>;

// Sums each block's terms, and leaves total / weight as the first of its pair. Blocks are followed
// by masks and counters, because a loop for each would mispredict its every end.
template <class Term>
GRADMARK_INLINE void find_means(const int32_t* plan, int64_t begin, int64_t end,
                                TotalAndWeight* blocks, Term term) {
  using Bits = Vector<int64_t, 2>;
  static constexpr Bits kKept[2] = {{-1, -1}, {0, 0}};
  TotalAndWeight running{};
  int64_t block = -1;
  const auto add = [&](int64_t i) {
    const int64_t is_first = uint32_t(plan[i]) >> 31;
    running = (TotalAndWeight)((Bits)running & kKept[is_first]) + term(i);
    return std::pair(block += is_first, running);
  };
  scatter(begin, end, blocks, add);
  for (; block >= 0; --block) blocks[block][0] /= blocks[block][1];
}

// A rank's is r (g - the block's r-weighted mean of g) / strength, with r the ranks for kl and 1
// for l2. An l2 sort's is the mean itself.
template <bool kRank, bool kWeighted, class T>
struct MeanGradient {
  const T *cotangent, *ranks;
  const int32_t* plan;
  double scale;
  TotalAndWeight* blocks;  // scratch, as is `terms`: each has two vectors to spare
  T* terms;
  T* gradient;

  // Short rows of several blocks each go through as one series, since no block spans two rows.
  void of_rows(const int64_t rows, const int64_t length) const {
    int32_t count = 0;
    for (int64_t i = 0; !kWeighted && rows > 1 && i < rows * length; ++i) count += plan[i] < 0;
    if (count > rows + rows / 4 && count < rows * length)
      return of_plain_blocks(0, rows * length, length);
    for (int64_t at = 0; at < rows * length; at += length) {
      MeanGradient{cotangent + at, ranks + at, plan + at, scale, blocks, terms, gradient + at}
          .of_row(length);
    }
  }

 private:
  void of_row(const int64_t length) const {
    int32_t count = 0;
    for (int64_t i = 0; i < length; ++i) count += plan[i] < 0;
    if (count == 1) return of_most(cotangent, 0, length, length, length);
    if (!kRank && count == length) {
      return scatter(0, length, gradient,
                     [&](int64_t i) { return std::pair(~plan[i], cotangent[i]); });
    }
    if (kWeighted || count > length / 2) return of_blocks(0, length);
    const int64_t begin = nearest_start<-1>(plan, length / 2, 0);
    const int64_t end = nearest_start<1>(plan, length / 2 + 1, length);
    if (2 * (end - begin) < length) return of_blocks(0, length);
    if (kRank) {
      std::copy_n(cotangent, length, gradient);
      for (int64_t i = 0; i < begin; ++i) gradient[index_of(plan[i])] = 0;
      for (int64_t i = end; i < length; ++i) gradient[index_of(plan[i])] = 0;
      of_most(gradient, 0, length, end - begin, length);
    } else {
      of_most(cotangent, begin, end, end - begin, length);
    }
    of_blocks(0, begin), of_blocks(end, length);
  }

  double weight(int64_t index) const { return kWeighted ? double(ranks[index]) : 1.0; }

  T result(int64_t index, double mean, double weights) const {
    if (!kRank) return mean;
    // r g / r may round, and a lone element must get exactly 0.
    const double factor = kWeighted ? weight(index) * (weight(index) != weights) : 1.0;
    return factor * (cotangent[index] - mean) * scale;
  }

  // Treats the whole row as a member of its largest block, which takes no gather and no scatter.
  void of_most(const T* given, int64_t begin, int64_t end, double members, int64_t length) const {
    double total = 0, weights = kWeighted ? 0 : members;
#pragma omp simd reduction(+ : total, weights)
    for (int64_t i = begin; i < end; ++i) {
      total += weight(i) * given[i];
      if (kWeighted) weights += weight(i);
    }
    const double mean = total / weights;
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) gradient[i] = result(i, mean, weights);
  }

  void of_blocks(int64_t begin, int64_t end) const {
    if (begin < end)
      kWeighted ? of_weighted_blocks(begin, end) : of_plain_blocks(begin, end, INT32_MAX);
  }

  // Calls move(row's start, first, count) on each row's part, or on a thread's share of a long one.
  template <class Move>
  static void in_parts(int64_t begin, int64_t end, int64_t length, Move move) {
    if (end - begin > (1 << 17)) {
      return in_parallel(end - begin, 1, [=](int64_t first, int64_t last) {
        move(0, begin + first, last - first);
      });
    }
    for (int64_t row = 0; row < end; row += length) {
      move(row, std::max(row, begin), std::min(row + length, end) - std::max(row, begin));
    }
  }

  void of_plain_blocks(const int64_t begin, const int64_t end, const int64_t length) const {
    const int32_t* const plan = this->plan;
    T* const terms = this->terms;
    const T *const given = cotangent, *const ordered = kRank ? terms : given;
    if (kRank) {
      in_parts(begin, end, length, [=](int64_t row, int64_t at, int64_t size) {
        take_in_order(plan + at, given + row, size, terms + at);
      });
    }
    // Where each block starts, and the total of the one before it.
    double *const totals = reinterpret_cast<double*>(blocks), *const places = totals +
                                                                              (end - begin) +
                                                                              2 * kWide;
    int64_t count = 0;
    Doubles sums{}, position = lane_numbers<double>();
    for (int64_t first = begin; first < end; first += kWord) {
      const int64_t last = std::min(first + kWord, end);
      uint64_t word = 0;
      in_vectors(first, last, [&](int64_t at, int size) {
        word |= uint64_t{starts_among(plan + at, size)} << (at - first);
      });
      in_vectors(first, last, [&](int64_t at, int size) {
        const unsigned starts = word & kEveryLane;
        const Doubles before = sums;
        sums = running_sums(load_as_doubles(ordered + at, size), starts, last_lane(before));
        store(totals + count, compressed(shifted<1>(before, sums), starts));
        store(places + count, compressed(position, starts));
        count += std::popcount(starts), position += kWide, word >>= kWide;
      });
    }
    store(totals + count, last_lane(sums)), store(places + count, splat(double(end - begin)));
    for (int64_t at = 0; at < count; at += kWide) {
      store(totals + at, load(totals + at + 1) / (load(places + at + 1) - load(places + at)));
    }
    Spreader means(totals);
    in_vectors(begin, end, [&, scale = scale](int64_t at, int size) {
      const Doubles mean = means.along(starts_among(plan + at, size));
      store_as(terms + at, kRank ? (load_as_doubles(ordered + at, size) - mean) * scale : mean);
    });
    in_parts(begin, end, length, [&](int64_t row, int64_t at, int64_t size) {
      put_in_place(plan + at, terms + at, size, gradient + row);
    });
  }

  void of_weighted_blocks(const int64_t begin, const int64_t end) const {
    find_means(plan, begin, end, blocks, [self = *this](int64_t i) {
      const int64_t at = kRank ? index_of(self.plan[i]) : i;
      return TotalAndWeight{self.weight(at) * self.cotangent[at], self.weight(at)};
    });
    scatter(begin, end, gradient, [block = int64_t{-1}, self = *this](int64_t i) mutable {
      const int32_t index = index_of(self.plan[i]);
      block += uint32_t(self.plan[i]) >> 31;
      return std::pair(index, self.result(index, self.blocks[block][0], self.blocks[block][1]));
    });
  }
};

// Each value's distance above the lowest of its block, negated.
template <class T>
void fill_exponents(const T* values, const int32_t* plan, int64_t length, double sign,
                    double* exponents) {
  // In a sorted, finite row the lowest is the first, so one pass with no branch will do.
  for (int32_t i = 0, first = 0; i < length; ++i) {
    const int32_t index = index_of(plan[i]);
    first ^= (first ^ index) & (plan[i] >> 31);
    exponents[i] = sign * (double(values[first]) - values[index]);
  }
  int64_t strays = 0;
  for (int64_t i = 0; i < length; ++i) strays += !(exponents[i] <= 0);
  for (int64_t begin = 0, end = 0; strays && begin < length; begin = end) {
    end = nearest_start<1>(plan, begin + 1, length);
    for (int64_t i = begin; i < end; ++i) exponents[i] = sign * values[index_of(plan[i])];
    const double lowest = *std::min_element(exponents + begin, exponents + end);
    for (int64_t i = begin; i < end; ++i) exponents[i] = difference(lowest, exponents[i]);
  }
}

// The block's cotangent, shared out by the softmax of -sign * values. `weights` is scratch.
template <class T>
void entropic_sort_gradient(const T* cotangent, const T* values, const int32_t* plan,
                            int64_t length, double sign, double* weights, TotalAndWeight* blocks,
                            T* gradient) {
  fill_exponents(values, plan, length, sign, weights);
  exponentiate(weights, length);
  find_means(plan, 0, length, blocks,
             [=](int64_t i) { return TotalAndWeight{cotangent[i], weights[i]}; });
  scatter(0, length, gradient, [&, block = int64_t{-1}](int64_t i) mutable {
    return std::pair(index_of(plan[i]), weights[i] * blocks[block += plan[i] < 0][0]);
  });
}

}  // namespace gradmark::sorting
