// A bitonic sorting network (Batcher, 1968) on 32-bit words. It has no branch to miss.
//
// Sorted order runs down the vectors first and across the lanes last: word i ends in lane
// i / count of vector i % count. So all but a few stages compare whole vectors, with no shuffle.
#pragma once

#include <bit>

#include "simd.h"

namespace gradmark::sorting {

using Words = Vector<uint32_t>;
constexpr int kWordLanes = kLanes<uint32_t>;
constexpr int kMinVectors = 8;

GRADMARK_INLINE Words lesser(Words a, Words b) { return a < b ? a : b; }
GRADMARK_INLINE Words greater(Words a, Words b) { return a < b ? b : a; }

GRADMARK_INLINE void put_in_order(Words& low, Words& high) {
  const Words least = lesser(low, high);
  high = greater(low, high);
  low = least;
}

// The best network for eight: 19 comparisons, all in registers.
GRADMARK_INLINE void sort_eight(Words* vectors) {
  constexpr int kPairs[19][2] = {{0, 2}, {1, 3}, {4, 6}, {5, 7}, {0, 4}, {1, 5}, {2, 6},
                                 {3, 7}, {0, 1}, {2, 3}, {4, 5}, {6, 7}, {2, 4}, {3, 5},
                                 {1, 4}, {3, 6}, {1, 2}, {3, 4}, {5, 6}};
#pragma GCC unroll 19
  for (const auto& pair : kPairs) put_in_order(vectors[pair[0]], vectors[pair[1]]);
}

// log2(kHeld) stages on one trip through memory, for every run of `size` vectors.
template <int kHeld>
void halve(Words* vectors, int count, int size) {
  const int stride = size / kHeld;
  for (Words* run = vectors; run < vectors + count; run += size) {
    for (Words* first = run; first < run + stride; ++first) {
      Words held[kHeld];
#pragma GCC unroll 8
      for (int i = 0; i < kHeld; ++i) held[i] = first[i * stride];
#pragma GCC unroll 3
      for (int gap = kHeld / 2; gap > 0; gap /= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kHeld; ++i) {
          if (!(i & gap)) put_in_order(held[i], held[i + gap]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kHeld; ++i) first[i * stride] = held[i];
    }
  }
}

// Sorts each bitonic run of `size` vectors, lane by lane.
inline void finish_merge(Words* vectors, int count, int size) {
  for (; size >= 8; size /= 8) halve<8>(vectors, count, size);
  if (size == 4) halve<4>(vectors, count, size);
  if (size == 2) halve<2>(vectors, count, size);
}

template <int kBits>
GRADMARK_INLINE Words lanes_swapped(Words words) {
  return shuffled(words, words, [](int lane) { return lane ^ kBits; });
}

// From `high` in the lanes that have this bit, and from `low` in the others.
template <int kBit>
GRADMARK_INLINE Words blended(Words low, Words high) {
  return shuffled(low, high, [](int lane) { return lane & kBit ? lane + kWordLanes : lane; });
}

template <int kGap>
GRADMARK_INLINE Words lanes_in_order(Words words) {
  if constexpr (kGap == 0) {
    return words;
  } else {
    const Words other = lanes_swapped<kGap>(words);
    return lanes_in_order<kGap / 2>(blended<kGap>(lesser(words, other), greater(words, other)));
  }
}

// Merges sorted lanes into sorted groups of kGroup lanes, and so on up to the whole width.
template <int kGroup>
void merge_lanes(Words* vectors, int count) {
  for (Words *front = vectors, *back = vectors + count - 1; front < back; ++front, --back) {
    Words low = *front, high = lanes_swapped<kGroup - 1>(*back);
    put_in_order(low, high);
    *front = lanes_in_order<kGroup / 4>(blended<kGroup / 2>(low, high));
    *back = lanes_in_order<kGroup / 4>(lanes_swapped<kGroup - 1>(blended<kGroup / 2>(high, low)));
  }
  finish_merge(vectors, count, count);
  if constexpr (kGroup < kWordLanes) merge_lanes<2 * kGroup>(vectors, count);
}

// Sorts each lane on its own. `count` is a power of two, and at least kMinVectors. Beyond
// the first `used`, the vectors are padding, which is in order already.
inline void sort_lanes(Words* vectors, int count, int used) {
  for (Words* run = vectors; run < vectors + used; run += 8) sort_eight(run);
  for (int size = 16; size <= count; size *= 2) {
    // A last run whose second half is padding has nothing to merge.
    const int merged = (used + size / 2 - 1) & -size;
    for (Words* run = vectors; run < vectors + merged; run += size) {
      for (int i = 0; i < size / 2; ++i) put_in_order(run[i], run[size - 1 - i]);
    }
    finish_merge(vectors, merged, size / 2);
  }
}

// Lane i of vector j changes places with lane j of vector i.
GRADMARK_INLINE void transpose(Words (&square)[kWordLanes]) {
  constexpr int kHalf = kWordLanes / 2;
#pragma GCC unroll 4
  for (int round = 1; round < kWordLanes; round *= 2) {
    Words zipped[kWordLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = shuffled(square[i], square[i + kHalf],
                               [](int lane) { return lane / 2 + lane % 2 * kWordLanes; });
      zipped[2 * i + 1] = shuffled(square[i], square[i + kHalf], [](int lane) {
        return kHalf + lane / 2 + lane % 2 * kWordLanes;
      });
    }
#pragma GCC unroll 16
    for (int i = 0; i < kWordLanes; ++i) square[i] = zipped[i];
  }
}

// Writes each lane's `count` words side by side. It may write a vector past the end.
inline void lanes_to_rows(const Words* vectors, int count, uint32_t* rows) {
  for (int first = 0; first < count; first += kWordLanes) {
    Words square[kWordLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kWordLanes; ++i) square[i] = vectors[(first + i) & (count - 1)];
    transpose(square);
#pragma GCC unroll 16
    for (int lane = 0; lane < kWordLanes; ++lane) store(rows + lane * count + first, square[lane]);
  }
}

// The reverse, where `count` is at least kWordLanes.
inline void rows_to_lanes(const uint32_t* rows, int count, Words* vectors) {
  for (int first = 0; first < count; first += kWordLanes) {
    Words square[kWordLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kWordLanes; ++lane) square[lane] = load(rows + lane * count + first);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kWordLanes; ++i) vectors[first + i] = square[i];
  }
}

inline void sort_words(Words* vectors, int count, int used) {
  sort_lanes(vectors, count, used);
  merge_lanes<2>(vectors, count);
}

}  // namespace gradmark::sorting
