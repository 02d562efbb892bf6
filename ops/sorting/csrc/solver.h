// Pool adjacent violators on one ordered row (Blondel, Teboul, Berthet and Djolonga, 2020).
//
// A block's sums are relative to one of its own elements, so that large offsets never cancel.
// A model says what a block holds, when two must pool, and what a block's elements become.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

#include "exponential.h"

namespace gradmark::sorting {

// Equal infinities are a tie like any other.
inline double difference(double a, double b) { return a == b ? 0 : a - b; }

// exp(-|gap| · scale) from each value to the next. Products of these spare the solver every exp.
template <class T>
void fill_fades(const T* values, int64_t length, double scale, double* fades) {
  for (int64_t i = 0; i + 1 < length; ++i) {
    fades[i] = -std::abs(difference(values[i + 1], values[i])) * scale;
  }
  fades[length - 1] = 0;
  exponentiate(fades, length);
}

// The target z - w moves by `scale` per unit of value and by `step` per position.
template <bool kRank>
struct Quadratic {
  struct Block {
    double start, first, count, total;  // total: of the targets, each less the first one
  };

  Quadratic(double inverse_strength, int64_t length)
      : scale(kRank ? inverse_strength : 1), step(kRank ? 1 : -inverse_strength), length(length) {}

  Block single(int64_t position, double value) const { return {double(position), value, 1, 0}; }

  bool pool(const Block& left, Block& right) const {
    const double gap = difference(right.first, left.first) * scale + left.count * step;
    const double total = right.total + gap * right.count;
    // Cross-multiplied, since a division would sit on the loop's critical path.
    if (!(total * left.count >= left.total * right.count)) return false;
    right = {left.start, left.first, left.count + right.count, left.total + total};
    return true;
  }

  // A function from an element's offset in the block, and its value, to its result.
  auto results(const Block& block) const {
    const double mean = block.total / block.count;
    if constexpr (kRank) {
      return [=, scale = scale, base = length - block.start - mean](int64_t, double value) {
        return base + difference(value, block.first) * scale;
      };
    } else {
      const double base = std::isinf(block.first) ? block.first : block.first + mean;
      return [=, step = step](int64_t offset, double) { return base - offset * step; };
    }
  }

  double scale, step, length;
};

struct EntropicRank {
  struct Block {
    double start, mass, ranks;  // mass: the sum of exp(z), less the first z
    double fade;                // of exp(z), from this block's start to the next one's
  };

  Block single(int64_t position, double) const {
    return {double(position), 1, double(length - position), fades[position]};
  }

  bool pool(const Block& left, Block& right) const {
    const double mass = right.mass * left.fade;
    if (!(mass * left.ranks >= left.mass * right.ranks)) return false;
    right = {left.start, left.mass + mass, left.ranks + right.ranks, left.fade * right.fade};
    return true;
  }

  auto results(const Block& block) const {
    return [own = fades + int64_t(block.start), rank = block.ranks / block.mass](
               int64_t offset, double) mutable { return std::exchange(rank, rank * own[offset]); };
  }

  double scale;
  int64_t length;
  double* fades = nullptr;
};

template <bool kIsSorted>
struct EntropicSort {
  struct Block {
    double start, lowest, z_mass, w_mass;  // sums of exp(z) and exp(w), less their largest
    double decay, fade;  // of exp(z) across the block, and in a sorted row of exp(w)
  };

  Block single(int64_t position, double value) const {
    return {double(position), value, 1, 1, decay, kIsSorted ? fades[position] : 1};
  }

  bool pool(const Block& left, Block& right) const {
    const double rise = difference(right.lowest, left.lowest);
    const double fade = kIsSorted ? left.fade : std::exp(-std::abs(rise));
    const double above = right.z_mass * left.w_mass, below = left.z_mass * right.w_mass;
    // Logarithms are left for where a product would underflow.
    const bool pools =
        left.decay < 1e-100 || fade < 1e-100
            ? (left.start - right.start) * scale + rise + std::log(above / below) >= 0
        : rise >= 0 ? above * left.decay >= below * fade
                    : above * left.decay * fade >= below;
    if (!pools) return false;
    right = {left.start,
             std::min(left.lowest, right.lowest),
             left.z_mass + right.z_mass * left.decay,
             rise >= 0 ? left.w_mass + right.w_mass * fade : left.w_mass * fade + right.w_mass,
             faint_as_zero(left.decay * right.decay),
             faint_as_zero(fade * right.fade)};
    return true;
  }

  auto results(const Block& block) const {
    const double ratio = block.z_mass / block.w_mass;
    const double base = block.lowest + (ratio == 1 ? 0 : std::log(ratio));
    return [=, scale = scale](int64_t offset, double) { return base + offset * scale; };
  }

  // A product that sank into the subnormals would stay there, and slow every later step.
  static double faint_as_zero(double factor) { return factor < 1e-150 ? 0 : factor; }

  double scale, decay;
  double* fades = nullptr;
};

// Fills `blocks` and returns their number. With `is_hard`, nothing pools.
template <class Model, class T>
int64_t solve(const Model model, const T* values, int64_t length, bool is_hard,
              typename Model::Block* blocks) {
  // The newest block stays in registers; only a finished one goes to the stack.
  auto top = model.single(0, values[0]);
  int64_t finished = 0;
  for (int64_t position = 1; position < length; ++position) {
    auto next = model.single(position, values[position]);
    if (!is_hard && model.pool(top, next)) {
      while (finished > 0 && model.pool(blocks[finished - 1], next)) --finished;
    } else {
      blocks[finished++] = top;
    }
    top = next;
  }
  blocks[finished] = top;
  return finished + 1;
}

}  // namespace gradmark::sorting
