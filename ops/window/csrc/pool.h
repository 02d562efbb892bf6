// Finds each window's winner, a line of outputs at a time.
#pragma once

#include <cmath>
#include <type_traits>

#include "geometry.h"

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

template <bool kMax, class T, class Index>
void pool_lines(const std::vector<Axis>& axes, const T* input, int64_t item_size, int64_t begin,
                int64_t end, T* values, Index* winners) {
  const Axis& last = axes.back();
  const std::vector<Sweep> sweeps = last.sweeps();
  const int64_t length = last.outputs();
  const auto pool_with = [&](auto output_step, auto source_step) {
    LineWalker walker(axes, begin);
    for (int64_t line = begin; line < end; ++line, walker.advance()) {
      T* best = values + line * length;
      Index* won = winners + line * length;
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
