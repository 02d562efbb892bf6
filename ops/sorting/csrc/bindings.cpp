// The sorting family's kernels. projection.py declares them and describes their arguments.
#include <numeric>

#include "gradients.h"
#include "hull.h"
#include "solver.h"
#include "sort.h"
#include "tensors.h"

namespace gradmark::sorting {
namespace {

constexpr int64_t kForwardCost = 8;  // per element, against streaming one
constexpr int64_t kBackwardCost = 4;

double inverse_of(double strength) { return strength > 0 ? std::min(1 / strength, 1e290) : 0; }

int64_t rows_in_a_batch(int64_t length) { return std::clamp<int64_t>(1024 / length, 1, 32); }

struct Options {
  int64_t length;
  double strength;
  bool sort, descending;
};

// Fills `ordered` and `plan` in solving order. A row that holds a NaN is left all NaN.
template <bool kRank, class T>
void put_in_solving_order(const Options options, const T* input, T* spare, T* ordered,
                          int32_t* plan) {
  const int64_t length = options.length;
  const T sign = options.descending ? -1 : 1;
  T* const values = options.sort ? spare : ordered;
  int has_nan = 0;
  for (int64_t i = 0; i < length; ++i) {
    values[i] = sign * input[i];
    has_nan |= input[i] != input[i];
  }
  if (has_nan) std::fill_n(ordered, length, NAN);
  if (has_nan || !options.sort) return std::iota(plan, plan + length, 0);
  sort_row(values, length, ordered, plan);
  if (kRank) std::reverse(plan, plan + length), std::reverse(ordered, ordered + length);
}

template <bool kRank, class Model, class T>
void project_row(const Model model, const Options options, const T* ordered,
                 typename Model::Block* blocks, T* output, int32_t* plan) {
  const int64_t length = options.length;
  if (std::isnan(ordered[0])) {
    std::fill_n(output, length, NAN);
    plan[0] = ~plan[0];
    return;
  }
  const int64_t count = solve(model, ordered, length, options.strength == 0, blocks);
  for (int64_t block = 0; block < count; ++block) {
    const int64_t begin = blocks[block].start;
    const int64_t end = block + 1 < count ? int64_t(blocks[block + 1].start) : length;
    const auto result = model.results(blocks[block]);
    for (int64_t i = begin; i < end; ++i) {
      const T value = result(i - begin, ordered[i]);
      output[kRank ? plan[i] : i] = !kRank && options.descending ? -value : value;
    }
    plan[begin] = ~plan[begin];
  }
}

template <bool kRank, class Model, class T>
void project_rows(const Model model, const Options options, int64_t rows, const T* input, T* output,
                  int32_t* plan) {
  const int64_t length = options.length, batch = rows_in_a_batch(length);
  const auto spare = scratch<T>(length), ordered = scratch<T>(length * batch);
  std::unique_ptr<typename Model::Block[]> blocks;
  constexpr bool kHasHull = std::is_same_v<Model, Quadratic<kRank>> && std::is_same_v<T, float>;
  const bool tries_hull = kHasHull && options.sort && options.strength > 0;
  Hull<kRank> hull(options.strength, length, tries_hull ? batch : 0);
  for (int64_t first = 0; first < rows; first += batch) {
    const int64_t count = std::min(batch, rows - first), at = first * length;
    for (int64_t row = 0; row < count * length; row += length) {
      put_in_solving_order<kRank>(options, input + at + row, spare.get(), &ordered[row],
                                  plan + at + row);
    }
    if constexpr (kHasHull) {
      const double sign = options.descending ? -1 : 1;
      if (tries_hull && hull.project(ordered.get(), count, sign, output + at, plan + at)) continue;
    }
    if (!blocks) blocks = scratch<typename Model::Block>(length);
    for (int64_t row = 0; row < count * length; row += length) {
      project_row<kRank>(model, options, &ordered[row], blocks.get(), output + at + row,
                         plan + at + row);
    }
  }
}

std::tuple<Tensor, Tensor> forward(const Tensor& given, double strength, bool rank, bool entropic,
                                   bool descending, bool sort) {
  const Tensor values = dense(given);
  const Tensor output = allocate_like(values), plan = allocate_like(values, ScalarType::Int);
  if (values.numel() == 0) return {output, plan};
  const int64_t length = values.size(values.dim() - 1);
  const Options options{length, strength, sort, descending};
  const double inverse = inverse_of(strength);
  with_dtype_of(values, [&]<class T>() {
    const T* input = read<T>(values);
    T* results = write<T>(output);
    int32_t* plans = write<int32_t>(plan);
    // Threads share whole batches, so that no result depends on how many there are.
    const int64_t rows = values.numel() / length, batch = rows_in_a_batch(length);
    in_parallel(
        ceil_div(rows, batch), kForwardCost * length * batch, [&](int64_t begin, int64_t end) {
          const auto project = [&]<bool kRank>(auto model) {
            const int64_t at = begin * batch * length,
                          count = std::min(end * batch, rows) - begin * batch;
            project_rows<kRank>(model, options, count, input + at, results + at, plans + at);
          };
          if (rank && entropic) {
            project.template operator()<true>(EntropicRank{inverse, length});
          } else if (rank) {
            project.template operator()<true>(Quadratic<true>(inverse, length));
          } else if (entropic) {
            project.template operator()<false>(EntropicSort{inverse, std::exp(-inverse)});
          } else {
            project.template operator()<false>(Quadratic<false>(inverse, length));
          }
        });
  });
  return {output, plan};
}

Tensor backward(const Tensor& given_cotangent, const Tensor& given_plan,
                const std::optional<Tensor>& given_weights, double strength, bool rank,
                bool descending) {
  const Tensor cotangent = dense(given_cotangent), plan = dense(given_plan);
  const Tensor weights = given_weights ? dense(*given_weights) : cotangent;
  require_same_size(cotangent, plan);
  require_same_size(cotangent, weights);
  const Tensor gradient = allocate_like(cotangent);
  if (gradient.numel() == 0) return gradient;
  const int64_t length = plan.size(plan.dim() - 1);
  const bool entropic = given_weights.has_value();
  const double sign = descending ? -1 : 1, scale = sign * inverse_of(strength);
  with_dtype_of(cotangent, [&]<class T>() {
    const T *g = read<T>(cotangent), *saved = read<T>(weights);
    const int32_t* plans = read<int32_t>(plan);
    T* out = write<T>(gradient);
    in_parallel(plan.numel() / length, kBackwardCost * length, [&](int64_t begin, int64_t end) {
      const auto softmax = scratch<double>(entropic && !rank ? length : 0);
      const auto sums = scratch<TotalAndWeight>(entropic && !rank ? 0 : length);
      const auto by_means = entropic ? mean_gradient<true, true, T>
                            : rank   ? mean_gradient<true, false, T>
                                     : mean_gradient<false, false, T>;
      for (int64_t at = begin * length; at < end * length; at += length) {
        if (entropic && !rank) {
          entropic_sort_gradient(g + at, saved + at, plans + at, length, sign, softmax.get(),
                                 out + at);
        } else {
          by_means(g + at, saved + at, plans + at, length, scale, sums.get(), out + at);
        }
      }
    });
  });
  return gradient;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("projection_forward_cpp", TORCH_BOX(&forward));
  library.impl("projection_backward_cpp", TORCH_BOX(&backward));
}

}  // namespace gradmark::sorting
