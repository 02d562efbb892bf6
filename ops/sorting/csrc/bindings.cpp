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

struct Options {
  int64_t length;
  double strength;
  bool sort, descending;
};

template <bool kRank, class Model, class T>
void project_rows(const Model model, const Options options, int64_t rows, const T* input, T* output,
                  int32_t* plan) {
  const int64_t length = options.length;
  const T sign = options.descending ? -1 : 1;
  const auto values = scratch<T>(length), ordered = scratch<T>(length);
  std::unique_ptr<typename Model::Block[]> blocks;
  constexpr bool kHasHull = std::is_same_v<Model, Quadratic<kRank>> && std::is_same_v<T, float>;
  const bool tries_hull = kHasHull && options.sort && options.strength > 0;
  Hull<kRank> hull(options.strength, tries_hull ? length : 0);
  for (; rows > 0; --rows, input += length, output += length, plan += length) {
    T* const signed_row = options.sort ? values.get() : ordered.get();
    int has_nan = 0;
    for (int64_t i = 0; i < length; ++i) {
      signed_row[i] = sign * input[i];
      has_nan |= input[i] != input[i];
    }
    if (options.sort && !has_nan) {
      sort_row(signed_row, length, ordered.get(), plan);
    } else {
      std::iota(plan, plan + length, 0);
    }
    if (has_nan) {
      std::fill_n(output, length, NAN);
      plan[0] = ~plan[0];
      continue;
    }
    if (kRank) std::reverse(plan, plan + length), std::reverse(&ordered[0], &ordered[0] + length);
    if constexpr (kHasHull) {
      if (tries_hull && hull.project(ordered.get(), sign, output, plan)) continue;
    }
    if (!blocks) blocks = scratch<typename Model::Block>(length);
    const int64_t count = solve(model, ordered.get(), length, options.strength == 0, blocks.get());
    for (int64_t block = 0; block < count; ++block) {
      const int64_t begin = blocks[block].start;
      const int64_t end = block + 1 < count ? int64_t(blocks[block + 1].start) : length;
      const auto result = model.results(blocks[block]);
      for (int64_t i = begin; i < end; ++i) {
        const T value = result(i - begin, ordered[i]);
        output[kRank ? plan[i] : i] = kRank ? value : sign * value;
      }
      plan[begin] = ~plan[begin];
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
    in_parallel(values.numel() / length, kForwardCost * length, [&](int64_t begin, int64_t end) {
      const auto project = [&]<bool kRank>(auto model) {
        const int64_t at = begin * length;
        project_rows<kRank>(model, options, end - begin, input + at, results + at, plans + at);
      };
      if (rank && entropic) {
        project.template operator()<true>(EntropicRank{inverse, length});
      } else if (rank) {
        project.template operator()<true>(Quadratic<true>(inverse, length));
      } else if (entropic) {
        project.template operator()<false>(EntropicSort{inverse, length});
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
      const auto sums = scratch<TotalAndCount>(entropic ? 0 : length);
      for (int64_t at = begin * length; at < end * length; at += length) {
        if (rank && entropic) {
          entropic_rank_gradient(g + at, saved + at, plans + at, length, scale, out + at);
        } else if (rank) {
          quadratic_gradient<true>(g + at, plans + at, length, scale, sums.get(), out + at);
        } else if (entropic) {
          entropic_sort_gradient(g + at, saved + at, plans + at, length, sign, softmax.get(),
                                 out + at);
        } else {
          quadratic_gradient<false>(g + at, plans + at, length, scale, sums.get(), out + at);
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
