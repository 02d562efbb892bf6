// Finds each window's winner, a line of outputs at a time.
#pragma once

#include <cmath>
#include <type_traits>

#include "geometry.h"
#include "simd.h"

namespace gradmark::window {

// Offers one tap's elements to their windows. Taps come in row-major order, so the first keeps a
// tie and the last NaN wins. A step that is a compile-time constant lets the loop vectorise.
template <bool kMax, class T, class Index, class OutputStep, class SourceStep>
void offer(const T* __restrict item, Index start, Index count, OutputStep output_step,
           SourceStep source_step, T* __restrict best, Index* __restrict winners) {
  const T* line = item + start;
  for (int64_t i = 0; i < count; ++i) {
    const T value = line[i * source_step], held = best[i * output_step];
    const Index winner = winners[i * output_step];
    const bool wins = (kMax ? value > held : value < held) | (value != value) | (winner < 0);
    best[i * output_step] = wins ? value : held;
    winners[i * output_step] = wins ? start + Index(i) * Index(source_step) : winner;
  }
}

// A whole line of float outputs, a vector at a time. Each vector meets all its taps while it is in
// registers, and masks stand in for the borders, so loads may run into the neighbouring lines.
template <bool kMax, int kStride>
void pool_in_registers(const Axis& axis, int32_t length, const float* item,
                       const std::vector<int32_t>& starts, float* best, int32_t* winners) {
  constexpr int kCount = kLanes<float>;
  const int32_t window = axis.window, gap = axis.window_dilation, low = axis.low;
  const uint32_t size = axis.size;
  for (int32_t next = 0; next < length; next += kCount) {
    const int32_t output = std::min(next, length - kCount);  // the last vector overlaps
    const int32_t origin = output * kStride - low;
    const Vector<int32_t> places = origin + lane_numbers<int32_t>() * kStride;
    Vector<float> held = splat(kMax ? -INFINITY : INFINITY);
    Vector<int32_t> winner = splat(-1);
    for (const int32_t start : starts) {
      for (int32_t tap = 0, shift = 0; tap < window; ++tap, shift += gap) {
        const float* from = item + start + origin + shift;
        Vector<float> value = load(from);
        if constexpr (kStride == 2) {
          value = shuffled(value, load(from + kCount), [](int lane) { return 2 * lane; });
        }
        const auto is_real = (Vector<uint32_t>)(places + shift) < size;
        const auto beats = (kMax ? value > held : value < held) | (value != value) | (winner >> 31);
        held = (beats & is_real) < 0 ? value : held;
        winner = (beats & is_real) < 0 ? places + (start + shift) : winner;
      }
    }
    store(best + output, held);
    store(winners + output, winner);
  }
}

template <bool kMax, class T, class Index>
void pool_lines(const std::vector<Axis>& axes, const T* input, int64_t elements, int64_t item_size,
                int64_t begin, int64_t end, T* values, Index* winners) {
  const Axis& last = axes.back();
  const std::vector<Sweep> sweeps = last.sweeps();
  const int64_t length = last.outputs();
  // How far past a line's start its loads go.
  const int64_t reach = length * last.stride + last.window * last.window_dilation - last.low;
  const bool fits_registers = last.base_dilation == 1 && length >= kLanes<float> &&
                              item_size + reach + 2 * std::abs(last.low) < INT32_MAX;
  const auto pool_with = [&](auto output_step, auto source_step) {
    LineWalker walker(axes, begin);
    std::vector<int32_t> starts;
    for (int64_t line = begin; line < end; ++line, walker.advance()) {
      T* best = values + line * length;
      Index* won = winners + line * length;
      if constexpr (std::is_same_v<T, float> && std::is_same_v<Index, int32_t> &&
                    !std::is_same_v<decltype(source_step), int64_t>) {
        if (fits_registers) {
          starts.clear();
          walker.for_each_source([&](int64_t start) { starts.push_back(start); });
          const int64_t item = walker.item * item_size;
          if (!starts.empty() && item + starts.front() >= last.low &&
              item + starts.back() + reach <= elements) {
            pool_in_registers<kMax, decltype(source_step)::value>(last, length, input + item,
                                                                  starts, best, won);
            continue;
          }
        }
      }
      std::fill_n(best, length, kMax ? -INFINITY : INFINITY);
      std::fill_n(won, length, -1);
      walker.for_each_source([&](int64_t start) {
        for (const Sweep& sweep : sweeps) {
          offer<kMax, T, Index>(input + walker.item * item_size, start + sweep.source, sweep.count,
                                output_step, source_step, best + sweep.output, won + sweep.output);
        }
      });
    }
  };
  using One = std::integral_constant<int64_t, 1>;
  if (last.output_step() == 1 && last.source_step() == 1) {
    pool_with(One{}, One{});
  } else if (last.output_step() == 1 && last.source_step() == 2) {
    pool_with(One{}, std::integral_constant<int64_t, 2>{});
  } else {
    pool_with(last.output_step(), last.source_step());
  }
}

}  // namespace gradmark::window
