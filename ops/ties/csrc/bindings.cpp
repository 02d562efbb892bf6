// The ties family's kernels. fused.py declares them and describes their results.
#include <string>

#include "select.h"
#include "simd.h"
#include "tensors.h"

namespace gradmark::ties {
namespace {

constexpr int64_t kTile = 1 << 12;  // stays in L1, so a second look at it costs no memory traffic

// A run's value, and how many elements match it or where the first does.
template <class T>
struct Found {
  T value;
  int64_t tally;
};

// A row with a NaN has NaN as its value, so a NaN always matches.
template <class T>
bool matches(T element, T value) {
  return (element == value) | (element != element);
}

template <class T>
int64_t tally_of(const T* run, int64_t length, T value, bool first) {
  const int64_t step = first ? 64 : kTile;
  int64_t total = 0;
  for (int64_t begin = 0; begin < length; begin += step) {
    int32_t count = 0;
    for (int64_t i = begin; i < std::min(begin + step, length); ++i)
      count += matches(run[i], value);
    if (first && count) {
      while (!matches(run[begin], value)) ++begin;
      return begin;
    }
    total += count;
  }
  return total;
}

template <class T>
bool has_nan(const T* run, int64_t length) {
  int found = 0;
  for (int64_t i = 0; i < length; ++i) found |= run[i] != run[i];
  return found;
}

// The maximum for a sign of 1, and the minimum for -1.
template <class T>
T extreme_of(const T* run, int64_t length, T sign) {
  constexpr int kChains = 4;  // a maximum takes several cycles, so one chain would leave units idle
  Vector<T> bests[kChains];
  decltype(bests[0] < bests[0]) nans{};
  for (Vector<T>& best : bests) best = splat(sign * run[0]);
  int64_t at = 0;
  for (; at + kChains * kLanes<T> <= length; at += kChains * kLanes<T>) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) {
      const Vector<T> elements = sign * load(run + at + chain * kLanes<T>);
      bests[chain] = elements > bests[chain] ? elements : bests[chain];
      nans |= elements != elements;
    }
  }
  T best = sign * run[0];
  if (at > 0) {
    for (const Vector<T>& chain : bests) bests[0] = chain > bests[0] ? chain : bests[0];
    for (int lane = 0; lane < kLanes<T>; ++lane) best = std::max(best, bests[0][lane]);
    if (sum_of_lanes<int64_t>(nans)) return NAN;
  }
  if (has_nan(run + at, length - at)) return NAN;
  for (; at < length; ++at) best = std::max(best, sign * run[at]);
  return sign * best;
}

template <class T>
void absorb(Found<T>& found, Found<T> later, T sign, bool first) {
  if (later.value == found.value || (std::isnan(later.value) && std::isnan(found.value))) {
    found.tally += first ? 0 : later.tally;
  } else if (std::isnan(later.value) || sign * later.value > sign * found.value) {
    found = later;
  }
}

// Rows are cut into tiles, so that one long row can use every thread.
template <class T>
void find_extremes(const T* input, int64_t rows, int64_t length, T sign, bool first, T* values,
                   int64_t* tallies) {
  const int64_t tiles = ceil_div(length, kTile);
  const auto parts = scratch<Found<T>>(tiles > 1 ? rows * tiles : 0);
  in_parallel(rows * tiles, std::min(length, kTile), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t row = tiles > 1 ? tile / tiles : tile, offset = (tile - row * tiles) * kTile;
      const int64_t count = std::min(kTile, length - offset);
      const T* run = input + row * length + offset;
      const T value = extreme_of(run, count, sign);
      const int64_t tally = tally_of(run, count, value, first) + (first ? offset : 0);
      if (tiles > 1) {
        parts[tile] = {value, tally};
      } else {
        values[row] = value, tallies[row] = tally;
      }
    }
  });
  for (int64_t row = 0; tiles > 1 && row < rows; ++row) {
    Found<T> found = parts[row * tiles];
    for (int64_t tile = 1; tile < tiles; ++tile)
      absorb(found, parts[row * tiles + tile], sign, first);
    values[row] = found.value, tallies[row] = found.tally;
  }
}

template <class T>
void find_medians(const T* input, int64_t rows, int64_t length, bool first, T* values,
                  int64_t* tallies) {
  in_parallel(rows, 4 * length, [&](int64_t begin, int64_t end) {
    const auto kept = scratch<T>(length), sample = scratch<T>(length / 4);
    for (int64_t row = begin; row < end; ++row) {
      const T* run = input + row * length;
      values[row] = has_nan(run, length)
                        ? T(NAN)
                        : select(run, length, (length - 1) / 2, kept.get(), sample.get());
      tallies[row] = tally_of(run, length, values[row], first);
    }
  });
}

std::tuple<Tensor, Tensor> forward(const Tensor& given, std::string kind, bool first) {
  STD_TORCH_CHECK(given.dim() > 0 && given.size(given.dim() - 1) > 0, "rows must not be empty");
  const Tensor input = dense(given);
  const auto shape = input.sizes().slice(0, input.dim() - 1);
  const Tensor value = torch::stable::new_empty(input, shape);
  const Tensor tally = allocate_like(value, ScalarType::Long);
  const int64_t rows = value.numel(), length = input.size(input.dim() - 1);
  with_dtype_of(input, [&]<class T>() {
    if (kind == "median") {
      find_medians(read<T>(input), rows, length, first, write<T>(value), write<int64_t>(tally));
    } else {
      find_extremes(read<T>(input), rows, length, T(kind == "max" ? 1 : -1), first, write<T>(value),
                    write<int64_t>(tally));
    }
  });
  return {value, tally};
}

Tensor backward(const Tensor& given_cotangent, const Tensor& given_input, const Tensor& given_value,
                const Tensor& given_tally, bool first) {
  const Tensor cotangent = dense(given_cotangent), value = dense(given_value);
  const Tensor input = first ? given_input : dense(given_input), tally = dense(given_tally);
  for (const Tensor& each : {cotangent, value, tally}) require_one_per_row(each, input);
  const Tensor gradient = allocate_like(input);
  const int64_t length = input.size(input.dim() - 1);
  with_dtype_of(input, [&]<class T>() {
    const T *g = read<T>(cotangent), *x = read<T>(input), *values = read<T>(value);
    const int64_t* tallies = read<int64_t>(tally);
    T* dx = write<T>(gradient);
    in_tiles(input.numel(), [=](int64_t begin, int64_t last) {
      for (int64_t row = begin / length; begin < last; ++row) {
        const int64_t end = std::min((row + 1) * length, last);
        if (first) {
          std::fill(dx + begin, dx + end, T(0));
          const int64_t winner = row * length + tallies[row];
          if (begin <= winner && winner < end) dx[winner] = g[row];
        } else {
          const T share = double(g[row]) / tallies[row], wanted = values[row];
#pragma omp simd
          for (int64_t i = begin; i < end; ++i) dx[i] = matches(x[i], wanted) ? share : 0;
        }
        begin = end;
      }
    });
  });
  return gradient;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("ties_forward_cpp", TORCH_BOX(&forward));
  library.impl("ties_backward_cpp", TORCH_BOX(&backward));
}

}  // namespace gradmark::ties
