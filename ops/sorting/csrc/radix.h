// A stable argsort whose cost does not depend on the values. The faster sorts fall back on it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "tensors.h"

namespace gradmark::sorting {

// The leading 32 bits of a value, arranged so that unsigned order is numeric order.
template <class T>
uint32_t leading_key(T value) {
  value += T(0);  // -0 ties with +0
  uint32_t bits;
  if constexpr (sizeof(T) == 4) {
    bits = std::bit_cast<uint32_t>(value);
  } else {
    bits = std::bit_cast<uint64_t>(value) >> 32;
  }
  return bits ^ (-(bits >> 31) | 0x80000000u);
}

class RadixSorter {
 public:
  explicit RadixSorter(int64_t length) : length_(length), buffer_(scratch<uint64_t>(2 * length)) {}

  // Fills `order` with the indices of the row, ascending. The row holds no NaN.
  template <class T>
  void argsort(const T* row, int32_t* order) {
    // Key and index share a word, so one move carries both and equal keys keep their order.
    uint64_t* words = buffer_.get();
    for (int64_t i = 0; i < length_; ++i) {
      words[i] = uint64_t{leading_key(row[i])} << 32 | i;
    }
    words = length_ < 1500 ? radix_sort<8>(words) : radix_sort<11>(words);
    for (int64_t i = 0; i < length_; ++i) order[i] = static_cast<int32_t>(words[i]);
    if constexpr (sizeof(T) == 8) order_equal_keys(words, row, order);
  }

 private:
  template <int kBits>
  uint64_t* radix_sort(uint64_t* words) {
    constexpr int kPasses = ceil_div(32, kBits);
    const auto digit = [](uint64_t word, int pass) {
      return word >> (32 + pass * kBits) & ((1 << kBits) - 1);
    };
    const int64_t length = length_;
    std::array<std::array<uint32_t, 1 << kBits>, kPasses> counts{};
    for (int64_t i = 0; i < length; ++i) {
      for (int pass = 0; pass < kPasses; ++pass) ++counts[pass][digit(words[i], pass)];
    }
    uint64_t* spare = words + length;
    for (int pass = 0; pass < kPasses; ++pass) {
      auto& next = counts[pass];
      if (next[digit(words[0], pass)] == length) continue;  // every key has this digit
      uint32_t total = 0;
      for (uint32_t& count : next) count = std::exchange(total, total + count);
      for (int64_t i = 0; i < length; ++i) spare[next[digit(words[i], pass)]++] = words[i];
      std::swap(words, spare);
    }
    return words;
  }

  // Doubles that agree in their leading 32 bits are rare, so they are compared in full afterwards.
  void order_equal_keys(const uint64_t* words, const double* row, int32_t* order) {
    const auto precedes = [&](int32_t a, int32_t b) { return row[a] < row[b]; };
    for (int64_t begin = 0, end = 1; begin < length_; begin = end++) {
      while (end < length_ && words[end] >> 32 == words[begin] >> 32) ++end;
      if (!std::is_sorted(order + begin, order + end, precedes)) {
        std::stable_sort(order + begin, order + end, precedes);
      }
    }
  }

  int64_t length_;
  std::unique_ptr<uint64_t[]> buffer_;
};

}  // namespace gradmark::sorting
