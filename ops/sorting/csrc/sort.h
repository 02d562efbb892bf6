// A stable sort of rows that hold no NaN, giving both their values and their indices.
//
// A coarse key and the index share a 32-bit word, so a vector sorts twice as many as it would of
// exact pairs. The few values that the coarse key cannot tell apart are then put right one by one.
#pragma once

#include <cmath>
#include <vector>

#include "network.h"
#include "radix.h"

namespace gradmark::sorting {

constexpr int64_t kShortRow = 8192;  // its words fit L1, and leave 19 bits for the key
constexpr int64_t kTinyRow = 64;

// A finite value that is likely to lie near the row's median.
template <class T>
T middle_of(const T* values, int64_t length) {
  const T a = values[length / 4], b = values[length / 2], c = values[length * 3 / 4];
  const T median = std::max(std::min(a, b), std::min(std::max(a, b), c));
  return std::isfinite(median) ? median : 0;
}

// Fills `keys` with numbers from 0 that never fall as the value rises, and returns the largest.
// They are linear near the row's middle and logarithmic beyond, so outliers cost few bits.
template <class T>
uint32_t make_keys(const T* __restrict values, int64_t length, uint32_t* __restrict keys) {
  const T a = values[length / 4], b = values[length / 2], c = values[length * 3 / 4];
  const T middle = middle_of(values, length);
  const float gap = std::min(std::max({a, b, c}) - middle, middle - std::min({a, b, c}));
  const float knee = gap > 0 && gap < 1e30f ? gap : 0;
  uint32_t lowest = UINT32_MAX, highest = 0;
  for (int64_t i = 0; i < length; ++i) {
    const float offset = values[i] - middle;
    const uint32_t size =
        std::bit_cast<uint32_t>(std::abs(offset) + knee) - std::bit_cast<uint32_t>(knee);
    keys[i] = 0x80000000u + (offset < 0 ? -size : size);
    lowest = std::min(lowest, keys[i]);
    highest = std::max(highest, keys[i]);
  }
  for (int64_t i = 0; i < length; ++i) keys[i] -= lowest;
  return highest - lowest;
}

inline int bits_to_drop(uint32_t largest, int kept) {
  return std::max(int(std::bit_width(largest)) - kept, 0);
}

template <class T>
void sort_by_radix(const T* values, int64_t length, T* sorted, int32_t* order) {
  RadixSorter(length).argsort(values, order);
  for (int64_t i = 0; i < length; ++i) sorted[i] = values[order[i]];
}

// Reads a row out of the network's lanes, putting right what the coarse key left out of order.
template <class T>
GRADMARK_INLINE void read_out(const uint32_t* words, int count, int padded, const T* values,
                              int length, T* __restrict sorted, int32_t* __restrict order) {
  int moves_left = 2 * length + 256;  // beyond this the values are clustered, and radix is quicker
  T largest = -INFINITY;
  for (int lane = 0, next = 0; next < length; ++lane) {
    const uint32_t* word = words + lane;
    for (const int end = std::min(next + count, length); next < end; ++next, word += kWordLanes) {
      const int32_t index = *word & (padded - 1);
      const T value = values[index];
      int place = next;
      if (value < largest) [[unlikely]] {
        for (; place > 0 && value < sorted[place - 1]; --place) {
          sorted[place] = sorted[place - 1], order[place] = order[place - 1];
        }
        if ((moves_left -= next - place) < 0) return sort_by_radix(values, length, sorted, order);
      } else {
        largest = value;
      }
      sorted[place] = value, order[place] = index;
    }
  }
}

template <class T>
void sort_short(const T* values, int length, T* sorted, int32_t* order) {
  Words vectors[kShortRow / kWordLanes];
  uint32_t* words = reinterpret_cast<uint32_t*>(vectors);
  const int padded = std::bit_ceil<uint32_t>(std::max(length, kMinVectors * kWordLanes));
  const int count = padded / kWordLanes, index_bits = std::countr_zero<uint32_t>(padded);
  const int shift = bits_to_drop(make_keys(values, length, words), 32 - index_bits);
  for (int i = 0; i < length; ++i) words[i] = words[i] >> shift << index_bits | i;
  std::fill(words + length, words + padded, UINT32_MAX);
  sort_words(vectors, count);
  read_out(words, count, padded, values, length, sorted, order);
}

// A row to each lane: nothing is shuffled, and a tiny row is not padded to fill whole vectors.
template <class T>
void sort_side_by_side(const T* values, int rows, int length, T* sorted, int32_t* order) {
  Words vectors[kTinyRow];
  uint32_t* words = reinterpret_cast<uint32_t*>(vectors);
  const int padded = std::bit_ceil<uint32_t>(std::max(length, kMinVectors));
  std::fill_n(vectors, padded, ~Words{});
  for (int row = 0; row < rows; ++row) {
    const T* own = values + row * length;
    const T middle = middle_of(own, length);
    for (int i = 0; i < length; ++i) {
      words[i * kWordLanes + row] = (leading_key(float(own[i] - middle)) & -padded) | i;
    }
  }
  sort_lanes(vectors, padded);
  for (int row = 0, at = 0; row < rows; ++row, at += length) {
    read_out(words + row, padded, padded, values + at, length, sorted + at, order + at);
  }
}

template <class T>
void sort_by_insertion(const T* values, int length, T* sorted, int32_t* order) {
  for (int next = 0; next < length; ++next) {
    int place = next;
    for (; place > 0 && values[next] < sorted[place - 1]; --place) {
      sorted[place] = sorted[place - 1], order[place] = order[place - 1];
    }
    sorted[place] = values[next], order[place] = next;
  }
}

// One pass deals the row into buckets that are short rows, and threads share those out.
template <class T>
void sort_long(const T* values, int64_t length, T* sorted, int32_t* order) {
  const auto keys = scratch<uint32_t>(length);
  const int bin_bits = std::min(int(std::bit_width<uint64_t>(length)) - 3, 15);
  const int shift = bits_to_drop(make_keys(values, length, keys.get()), bin_bits);
  std::vector<int32_t> bins(1 << bin_bits), starts{0};
  for (int64_t i = 0; i < length; ++i) ++bins[keys[i] >> shift];

  // Each bin's count becomes its bucket's number. Buckets fill a power of two, to spare padding.
  const int64_t capacity = length > (1 << 17) ? 4096 : 1024;
  int32_t filled = 0;
  for (int32_t& bin : bins) {
    if (filled > starts.back() && filled + bin - starts.back() > capacity) starts.push_back(filled);
    filled += std::exchange(bin, starts.size() - 1);
  }
  std::vector<int32_t> cursors = starts;
  starts.push_back(length);
  for (int64_t i = 0; i < length; ++i) {
    const int32_t place = cursors[bins[keys[i] >> shift]]++;
    sorted[place] = values[i], order[place] = i;
  }

  in_parallel(cursors.size(), 4 * capacity, [&](int64_t first, int64_t last) {
    std::vector<T> dealt;
    std::vector<int32_t> indices;
    for (int64_t bucket = first; bucket < last; ++bucket) {
      const int64_t begin = starts[bucket], end = starts[bucket + 1];
      if (std::is_sorted(sorted + begin, sorted + end)) continue;
      dealt.assign(sorted + begin, sorted + end);
      indices.assign(order + begin, order + end);
      if (end - begin <= kShortRow) {
        sort_short(dealt.data(), end - begin, sorted + begin, order + begin);
      } else {
        sort_by_radix(dealt.data(), end - begin, sorted + begin, order + begin);
      }
      for (int64_t i = begin; i < end; ++i) order[i] = indices[order[i]];
    }
  });
}

template <class T>
void sort_rows(const T* values, int64_t rows, int64_t length, T* sorted, int32_t* order) {
  for (int64_t count = 0, at = 0; rows > 0; rows -= count, at += count * length) {
    const bool fills_lanes = length <= kTinyRow && rows > kWordLanes / 2;
    count = fills_lanes ? std::min<int64_t>(rows, kWordLanes) : 1;
    if (fills_lanes) {
      sort_side_by_side(values + at, count, length, sorted + at, order + at);
    } else if (length <= 8) {
      sort_by_insertion(values + at, length, sorted + at, order + at);
    } else if (length <= kShortRow) {
      sort_short(values + at, length, sorted + at, order + at);
    } else {
      sort_long(values + at, length, sorted + at, order + at);
    }
  }
}

}  // namespace gradmark::sorting
