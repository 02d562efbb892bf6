// Moving the lanes of a vector of doubles by a mask of bits, which is how blocks of any length are
// followed with no branch. AVX-512 and AVX2 have instructions for it, and others get plain loops.
#pragma once

#include <array>
#include <bit>
#include <type_traits>

#include "simd.h"

#if GRADMARK_VECTOR_BYTES == 64 && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define GRADMARK_AVX512
#include <immintrin.h>
#elif GRADMARK_VECTOR_BYTES == 32 && defined(__AVX2__)
#define GRADMARK_AVX2
#include <immintrin.h>
#endif

namespace gradmark::sorting {

constexpr int kWide = kLanes<double>;
constexpr unsigned kEveryLane = (1 << kWide) - 1;
using Doubles = Vector<double>;
using Wholes = Vector<int64_t>;

// Calls body(at, count) over [begin, end). Only the last count is below kWide, and not a constant.
template <class Body>
GRADMARK_INLINE void in_vectors(int64_t begin, int64_t end, Body body) {
  for (; begin + kWide <= end; begin += kWide) body(begin, kWide);
  if (begin < end) body(begin, int(end - begin));
}

// A store whose address waits for a mask can hold up every later load (see `reading_ahead`). So
// the masks of this many elements are found first, in one word, and then the lanes are moved.
constexpr int64_t kWord = 64;

GRADMARK_INLINE unsigned first_lanes(int count) { return (1u << count) - 1; }

// The other lanes are 0.
template <class T>
GRADMARK_INLINE Vector<T, kWide> load_first(const T* from, int count) {
  using V = Vector<T, kWide>;
  if (count == kWide) return load<T, kWide>(from);
#ifdef GRADMARK_AVX512
  if constexpr (sizeof(T) == 4) {
    return (V)_mm256_maskz_loadu_epi32(first_lanes(count), from);
  } else {
    return (V)_mm512_maskz_loadu_epi64(first_lanes(count), from);
  }
#else
  V vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
#endif
}

template <class T>
GRADMARK_INLINE Doubles load_as_doubles(const T* from, int count) {
#if defined(GRADMARK_AVX512)
  if constexpr (sizeof(T) == 4) return _mm512_cvtps_pd(load_first(from, count));
#elif defined(GRADMARK_AVX2)
  if constexpr (sizeof(T) == 4) return _mm256_cvtps_pd(load_first(from, count));
#endif
  return __builtin_convertvector(load_first(from, count), Doubles);
}

// It writes a whole vector.
template <class T>
GRADMARK_INLINE void store_as(T* to, Doubles values) {
  store(to, __builtin_convertvector(values, Vector<T, kWide>));
}

// By halves, each laid into a double's mantissa, where there is no instruction for it.
GRADMARK_INLINE Doubles to_doubles(Wholes wholes) {
#if defined(__AVX512DQ__) || defined(__aarch64__)
  return __builtin_convertvector(wholes, Doubles);
#else
  const auto bits = (Vector<uint64_t>)wholes;
  const auto high = (Doubles)(bits >> 32 ^ 0x4530000080000000);
  const auto low = (Doubles)((bits & 0xffffffff) | 0x4330000000000000);
  return high - (0x1p84 + 0x1p63 + 0x1p52) + low;
#endif
}

// A bit for each entry of a plan that starts a block.
GRADMARK_INLINE unsigned starts_among(const int32_t* plan, int count) {
  const auto entries = load_first(plan, count);
#if defined(GRADMARK_AVX512)
  return _mm256_movemask_ps((__m256)entries);
#elif defined(GRADMARK_AVX2)
  return _mm_movemask_ps((__m128)entries);
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kWide; ++lane) bits |= (entries[lane] < 0) << lane;
  return bits;
#endif
}

// Of Doubles or of Wholes.
template <class V>
GRADMARK_INLINE unsigned where_greater(V first, V second) {
#if defined(GRADMARK_AVX512)
  if constexpr (std::is_same_v<V, Doubles>) {
    return _mm512_cmp_pd_mask(first, second, _CMP_GT_OQ);
  } else {
    return _mm512_cmpgt_epi64_mask((__m512i)first, (__m512i)second);
  }
#elif defined(GRADMARK_AVX2)
  return _mm256_movemask_pd((__m256d)(first > second));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kWide; ++lane) bits |= (first[lane] > second[lane]) << lane;
  return bits;
#endif
}

// For each mask, where each 32-bit half of the result comes from.
template <class SourceOf>
constexpr auto permutations(SourceOf source_of) {
  std::array<std::array<uint8_t, 2 * kWide>, 1 << kWide> table{};
  for (unsigned bits = 0; bits <= kEveryLane; ++bits) {
    for (int half = 0; half < 2 * kWide; ++half) {
      table[bits][half] = 2 * source_of(bits, half / 2) + half % 2;
    }
  }
  return table;
}

template <class V>
GRADMARK_INLINE V permuted(V vector, const std::array<uint8_t, 2 * kWide>& sources) {
#if defined(GRADMARK_AVX512)
  const auto bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(&sources));
  return (V)_mm512_permutexvar_epi32(_mm512_cvtepu8_epi32(bytes), (__m512i)vector);
#elif defined(GRADMARK_AVX2)
  const auto bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(&sources));
  return (V)_mm256_permutevar8x32_epi32((__m256i)vector, _mm256_cvtepu8_epi32(bytes));
#else
  V result{};
  for (int lane = 0; lane < kWide; ++lane) result[lane] = vector[sources[2 * lane] / 2];
  return result;
#endif
}

// The chosen lanes, moved to the front.
template <class V>
GRADMARK_INLINE V compressed(V vector, unsigned bits) {
  static constexpr auto kSources = permutations([](unsigned chosen, int lane) {
    for (; lane > 0; --lane) chosen &= chosen - 1;
    return chosen ? std::countr_zero(chosen) : 0;
  });
  return permuted(vector, kSources[bits]);
}

// The other lanes become 0.
template <class V>
GRADMARK_INLINE V kept(V vector, unsigned bits) {
#ifdef GRADMARK_AVX512
  return (V)_mm512_maskz_mov_epi64(bits, (__m512i)vector);
#else
  static constexpr auto kMasks = [] {
    std::array<std::array<int64_t, kWide>, 1 << kWide> masks{};
    for (unsigned each = 0; each <= kEveryLane; ++each) {
      for (int lane = 0; lane < kWide; ++lane) masks[each][lane] = -int64_t(each >> lane & 1);
    }
    return masks;
  }();
  return (V)((Wholes)vector & load(kMasks[bits].data()));
#endif
}

// Moved up by kBy lanes. The last lanes of `earlier` come in.
template <int kBy, class V>
GRADMARK_INLINE V shifted(V earlier, V vector) {
  return shuffled(earlier, vector, [](int lane) { return kWide + lane - kBy; });
}

template <class V>
GRADMARK_INLINE V last_lane(V vector) {
  return shuffled(vector, vector, [](int) { return kWide - 1; });
}

template <int kBy = 1, class V>
GRADMARK_INLINE V running_sums(V terms) {
  if constexpr (kBy >= kWide) {
    return terms;
  } else {
    return running_sums<2 * kBy>(terms + shifted<kBy>(V{}, terms));
  }
}

// Each begins afresh at a lane of `starts`. Those before the first go on from `carried`.
template <int kBy = 1>
GRADMARK_INLINE Doubles running_sums(Doubles terms, unsigned starts, Doubles carried) {
  if constexpr (kBy >= kWide) {
    return terms + kept(carried, ~starts & kEveryLane);
  } else {
    terms += kept(shifted<kBy>(Doubles{}, terms), ~starts & kEveryLane);
    return running_sums<2 * kBy>(terms, starts | starts << kBy, carried);
  }
}

// Gives each element the value of its block, a vector at a time. It reads a vector past the last.
class Spreader {
 public:
  explicit Spreader(const double* of_blocks) : next_(of_blocks) {}

  GRADMARK_INLINE Doubles along(unsigned starts) {
    static constexpr auto kSources = permutations(
        [](unsigned bits, int lane) { return std::popcount(bits >> 1 & ((1u << lane) - 1)); });
    const Doubles values = load(next_ - (~starts & 1));
    next_ += std::popcount(starts);
    return permuted(values, kSources[starts]);
  }

 private:
  const double* next_;
};

}  // namespace gradmark::sorting
