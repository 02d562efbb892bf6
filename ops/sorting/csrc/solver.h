// Pool adjacent violators on one ordered row (Blondel, Teboul, Berthet and Djolonga, 2020).
//
// A model says what a block holds, when two must pool, and what a block's elements become.
// blocks.py explains the form in which each keeps its sums.
#pragma once

#include <algorithm>
#include <bit>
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

struct QuadraticSort {
  struct Block {
    double start, count, exact, rest, mean;
  };

  template <class T>
  void fit_to(const T* row, int64_t length) {
    double largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < length; ++i) {
      largest = std::max<double>(largest, std::abs(row[i]) < INFINITY ? std::abs(row[i]) : 0);
    }
    const int exponent = std::ilogb(std::max(largest, 0x1p-850)) + std::bit_width<uint64_t>(length);
    quantum = std::ldexp(1.0, exponent - 52), per_quantum = 1 / quantum;
  }

  Block single(int64_t position, double value) const {
    const double exact = std::isinf(value) ? 0 : std::trunc(value * per_quantum) * quantum;
    return {double(position), 1, exact * kShrink, value - exact, value};
  }

  bool pool(const Block& left, Block& right) const {
    const double count = left.count + right.count;
    if (!(difference(right.mean, left.mean) >= count / 2 * step)) return false;
    const double exact = left.exact + right.exact, rest = left.rest + right.rest;
    right = {left.start, count, exact, rest, exact / count / kShrink + rest / count};
    return true;
  }

  // A function from an element's offset in the block, and its value, to its result.
  auto results(const Block& block) const {
    return [mean = block.mean, centre = (block.count - 1) / 2, step = step](
               int64_t offset, double) { return mean + (offset - centre) * step; };
  }

  static constexpr double kShrink = 0x1p-32;
  double step, quantum = 0, per_quantum = 0;
};

struct QuadraticRank {
  struct Block {
    double start, first, count, total;  // total: of the targets, each less the first one
  };

  Block single(int64_t position, double value) const { return {double(position), value, 1, 0}; }

  bool pool(const Block& left, Block& right) const {
    const double gap = difference(right.first, left.first) * scale + left.count;
    const double total = right.total + gap * right.count;
    // Cross-multiplied, since a division would sit on the loop's critical path.
    if (!(total * left.count >= left.total * right.count)) return false;
    right = {left.start, left.first, left.count + right.count, left.total + total};
    return true;
  }

  auto results(const Block& block) const {
    const double base = length - block.start - block.total / block.count;
    return [=, scale = scale](int64_t, double value) {
      return base + difference(value, block.first) * scale;
    };
  }

  double scale;
  int64_t length;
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

// With logarithms, for strengths so large that sums of exponentials would round the gaps away.
struct PreciseEntropicSort {
  struct Block {
    double start, count, lowest, log_mean, lift;
  };

  Block single(int64_t position, double value) const { return {double(position), 1, value, 0, 0}; }

  bool pool(const Block& left, Block& right) const {
    const double rise = difference(right.lowest, left.lowest) + (right.lift - left.lift);
    if (!(rise >= left.count * step)) return false;
    const double count = left.count + right.count, lowest = std::min(left.lowest, right.lowest);
    const double first = left.log_mean + difference(lowest, left.lowest);
    const double second = right.log_mean + difference(lowest, right.lowest);
    const double deficit =
        (left.count * std::expm1(first) + right.count * std::expm1(second)) / count;
    const double log_mean =
        deficit > -0.5
            ? std::log1p(deficit)
            : std::log((left.count * std::exp(first) + right.count * std::exp(second)) / count);
    const double of_steps = count * step < 0.1
                                ? log_mean_decay(count * step) - log_mean_decay(step)
                                : std::log(std::expm1(-count * step) / (count * std::expm1(-step)));
    right = {left.start, count, lowest, log_mean, of_steps - log_mean};
    return true;
  }

  auto results(const Block& block) const {
    return [base = block.lowest + block.lift, step = step](int64_t offset, double) {
      return base + offset * step;
    };
  }

  // log((1 - exp(-t)) / t), for t < 0.1.
  static double log_mean_decay(double t) {
    const double square = t * t;
    return square * (1. / 24 - square * (1. / 2880 - square * (1. / 181440 - square / 9676800))) -
           t / 2;
  }

  double step;
};

// With no exp or log in its loop. Its results are off by a few 1e-16, whatever their size.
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
