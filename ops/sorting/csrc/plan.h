// Walking a row's plan, which lists its elements' indices in solving order. The first of a block
// is complemented.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd.h"

namespace gradmark::sorting {

inline int32_t index_of(int32_t entry) { return entry ^ (entry >> 31); }

// Calls write(i, read(i)) over [begin, end), reading several ahead. Hosts that disable speculative
// store bypass hold each load until all earlier stores know their addresses, so a loop whose stores
// go where its loads say would otherwise run one iteration at a time.
template <class Read, class Write>
GRADMARK_INLINE void reading_ahead(int64_t begin, int64_t end, Read read, Write write) {
  for (; begin + 4 <= end; begin += 4) {
    const auto a = read(begin), b = read(begin + 1), c = read(begin + 2), d = read(begin + 3);
    write(begin, a), write(begin + 1, b), write(begin + 2, c), write(begin + 3, d);
  }
  for (; begin < end; ++begin) write(begin, read(begin));
}

// Sets row[index] = value for each pair that `pair_at` gives.
template <class T, class PairAt>
GRADMARK_INLINE void scatter(int64_t begin, int64_t end, T* row, PairAt pair_at) {
  reading_ahead(begin, end, pair_at, [=](int64_t, auto pair) { row[pair.first] = pair.second; });
}

// Calls move(i, index) for each entry. A vector pass strips the marks, and indices are read in
// groups, as in `reading_ahead`.
template <class Move>
GRADMARK_INLINE void along_plan(const int32_t* plan, int64_t count, Move move) {
  constexpr int kRun = 256, kGroup = 8;
  alignas(64) uint32_t indices[kRun + kGroup];
  for (int64_t begin = 0; begin < count; begin += kRun) {
    const int size = std::min<int64_t>(kRun, count - begin);
    for (int i = 0; i < size; ++i) indices[i] = index_of(plan[begin + i]);
    int at = 0;
    for (; at + kGroup <= size; at += kGroup) {
      uint32_t held[kGroup];
#pragma GCC unroll 8
      for (int i = 0; i < kGroup; ++i) {
        held[i] = indices[at + i];
        asm volatile("" : "+r"(held[i]));  // or the compiler would read it where it is used
      }
#pragma GCC unroll 8
      for (int i = 0; i < kGroup; ++i) move(begin + at + i, held[i]);
    }
    for (; at < size; ++at) move(begin + at, indices[at]);
  }
}

template <class T>
void take_in_order(const int32_t* plan, const T* row, int64_t count, T* ordered) {
  along_plan(plan, count, [=](int64_t i, uint32_t index) { ordered[i] = row[index]; });
}

template <class T>
void put_in_place(const int32_t* plan, const T* ordered, int64_t count, T* row) {
  along_plan(plan, count, [=](int64_t i, uint32_t index) { row[index] = ordered[i]; });
}

// The first position from `at` on, in steps of kStep, at which a block starts; or else `stop`.
template <int kStep>
int64_t nearest_start(const int32_t* plan, int64_t at, int64_t stop) {
  constexpr int kRun = 32;
  for (; (stop - at) * kStep >= kRun; at += kStep * kRun) {
    const int32_t* run = kStep > 0 ? plan + at : plan + at - kRun + 1;
    int32_t marks = 0;
#pragma omp simd reduction(| : marks)
    for (int i = 0; i < kRun; ++i) marks |= run[i];
    if (marks < 0) break;
  }
  while (at != stop && plan[at] >= 0) at += kStep;
  return at;
}

}  // namespace gradmark::sorting
