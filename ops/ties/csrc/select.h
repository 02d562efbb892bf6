// The k-th smallest of a row, by bracketing it with a sample (after Floyd and Rivest, 1975).
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace gradmark::ties {

constexpr int64_t kShortRow = 32;

// Quadratic, but vectorised and free of branches.
template <class T>
T select_by_counting(const T* values, int length, int rank) {
  T result = -INFINITY;
  for (int i = 0; i < length; ++i) {
    int smaller = 0;
    for (int j = 0; j < length; ++j) smaller += values[j] < values[i];
    result = smaller <= rank ? std::max(result, values[i]) : result;
  }
  return result;
}

// `values` holds no NaN. `kept` has room for `length` elements, and `sample` for a quarter of that.
template <class T>
T select(const T* values, int64_t length, int64_t rank, T* kept, T* sample) {
  for (int round = 0; length > kShortRow; ++round) {
    if (round == 12) {  // the samples keep missing
      if (values != kept) std::copy_n(values, length, kept);
      std::nth_element(kept, kept + rank, kept + length);
      return kept[rank];
    }
    const int64_t size = length <= 512 ? 8 : 2 * std::sqrt(length), gap = length / size;
    for (int64_t i = 0; i < size; ++i) sample[i] = values[i * gap + (i * 40503) % gap];
    const int64_t expected = rank * size / length, margin = size == 8 ? 1 : std::sqrt(size);
    const auto from_sample = [&](int64_t at) {
      at = std::clamp<int64_t>(at, 0, size - 1);
      if (size <= kShortRow) return select_by_counting(sample, size, at);
      std::nth_element(sample, sample + at, sample + size);
      return sample[at];
    };
    const T low = from_sample(expected - margin), high = from_sample(expected + margin);

    int64_t below_low = 0, up_to_low = 0, below_high = 0, up_to_high = 0;
    for (int64_t i = 0; i < length; ++i) {
      below_low += values[i] < low;
      up_to_low += values[i] <= low;
      below_high += values[i] < high;
      up_to_high += values[i] <= high;
    }
    if (below_low <= rank && rank < up_to_low) return low;
    if (below_high <= rank && rank < up_to_high) return high;

    // Every element is stored, and the cursor moves on only past those wanted: no branch to miss.
    const auto keep = [&](int64_t dropped_below, auto is_wanted) {
      int64_t count = 0;
      for (int64_t i = 0; i < length; ++i) {
        const T value = values[i];
        kept[count] = value;
        count += is_wanted(value);
      }
      values = kept, length = count, rank -= dropped_below;
    };
    if (rank < below_low) {
      keep(0, [=](T value) { return value < low; });
    } else if (rank >= up_to_high) {
      keep(up_to_high, [=](T value) { return value > high; });
    } else {
      keep(up_to_low, [=](T value) { return (value > low) & (value < high); });
    }
  }
  return select_by_counting(values, length, rank);
}

}  // namespace gradmark::ties
