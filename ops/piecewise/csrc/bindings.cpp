// The fused passes. x is [outer, channels, inner], and each slope is [channels].
//
// Where inner > 1, a tile is a run of elements with one pair of slopes. Otherwise it is a band of
// rows with a pair for each column. Tiles are fixed, so sums do not depend on the thread count.
#include <vector>

#include "simd.h"
#include "tensors.h"

namespace gradmark::piecewise {
namespace {

constexpr int64_t kRun = 2048;  // short enough for a sum in float's vector lanes to stay accurate
constexpr int64_t kBand = 128;

struct Layout {
  Layout(const Tensor& x, const Tensor& negative, const Tensor& positive, int64_t inner_dims)
      : channels(negative.numel()) {
    require_same_size(negative, positive);
    for (int64_t dim = x.dim() - inner_dims; dim < x.dim(); ++dim) inner *= x.size(dim);
    if (x.numel() == 0) return;
    STD_TORCH_CHECK(channels > 0 && x.numel() % (channels * inner) == 0, "slopes do not fit x");
    outer = x.numel() / (channels * inner);
  }

  int64_t runs_per_line() const { return ceil_div(inner, kRun); }
  int64_t tiles() const {
    return inner > 1 ? outer * channels * runs_per_line() : ceil_div(outer, kBand);
  }
  int64_t channel_of(int64_t run) const { return run / runs_per_line() % channels; }

  // Calls run(tile, offset, count) for each run, or row(tile, offset) for each row of each band.
  template <class Run, class Row>
  void for_each_tile(Run run, Row row) const {
    const int64_t cost = inner > 1 ? std::min(inner, kRun) : kBand * channels;
    in_parallel(tiles(), cost, [&](int64_t first, int64_t last) {
      for (int64_t tile = first; tile < last; ++tile) {
        if (inner > 1) {
          const int64_t begin = tile % runs_per_line() * kRun;
          run(tile, tile / runs_per_line() * inner + begin, std::min(kRun, inner - begin));
          continue;
        }
        for (int64_t line = tile * kBand; line < std::min(outer, (tile + 1) * kBand); ++line) {
          row(tile, line * channels);
        }
      }
    });
  }

  int64_t outer = 0, channels, inner = 1;
};

Tensor forward(const Tensor& given_x, const Tensor& given_negative, const Tensor& given_positive,
               int64_t inner_dims) {
  const Tensor input = dense(given_x), output = allocate_like(input);
  const Tensor negative = dense(given_negative), positive = dense(given_positive);
  const Layout layout(input, negative, positive, inner_dims);
  with_dtype_of(input, [&]<class T>() {
    const T *x = read<T>(input), *belows = read<T>(negative), *aboves = read<T>(positive);
    T* y = write<T>(output);
    layout.for_each_tile(
        [=](int64_t tile, int64_t at, int64_t count) {
          const T below = belows[layout.channel_of(tile)], above = aboves[layout.channel_of(tile)];
#pragma omp simd
          for (int64_t i = at; i < at + count; ++i) y[i] = x[i] * (x[i] >= 0 ? above : below);
        },
        [=](int64_t, int64_t at) {
#pragma omp simd
          for (int64_t i = 0; i < layout.channels; ++i) {
            const T below = belows[i], above = aboves[i];
            y[at + i] = x[at + i] * (x[at + i] >= 0 ? above : below);
          }
        });
  });
  return output;
}

std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& given_cotangent, const Tensor& given_x,
                                            const Tensor& given_negative,
                                            const Tensor& given_positive, int64_t inner_dims) {
  const Tensor cotangent = dense(given_cotangent), input = dense(given_x);
  const Tensor negative = dense(given_negative), positive = dense(given_positive);
  require_same_size(cotangent, input);
  const Tensor gradient = allocate_like(input);
  const Tensor negative_gradient = allocate_like(negative),
               positive_gradient = allocate_like(positive);
  const Layout layout(input, negative, positive, inner_dims);
  const int64_t channels = layout.channels;
  const int64_t partials = layout.tiles() * (layout.inner > 1 ? 1 : channels);
  with_dtype_of(input, [&]<class T>() {
    std::vector<T> sums(2 * partials);  // a tile's are short; the totals below are in double
    T *sums_below = sums.data(), *sums_above = sums.data() + partials;
    const T *g = read<T>(cotangent), *x = read<T>(input);
    const T *belows = read<T>(negative), *aboves = read<T>(positive);
    T* dx = write<T>(gradient);
    layout.for_each_tile(
        [=](int64_t tile, int64_t at, int64_t count) {
          const T below = belows[layout.channel_of(tile)], above = aboves[layout.channel_of(tile)];
          Vector<T> sum_below{}, sum_above{};
          for_each_vector<T>(at, at + count, [&, g, x, dx, below, above](auto lanes) {
            const Vector<T> value = lanes.of(x), incoming = lanes.of(g), product = incoming * value;
            lanes.set(dx, incoming * (value >= 0 ? splat(above) : splat(below)));
            sum_below += value >= 0 ? Vector<T>{} : product;
            sum_above += value >= 0 ? product : Vector<T>{};
          });
          sums_below[tile] = sum_of_lanes<double>(sum_below);
          sums_above[tile] = sum_of_lanes<double>(sum_above);
        },
        [=](int64_t tile, int64_t at) {
          T *sum_below = sums_below + tile * channels, *sum_above = sums_above + tile * channels;
          for_each_vector<T>(0, channels, [=](auto lanes) {
            const Vector<T> value = lanes.of(x + at), incoming = lanes.of(g + at);
            const Vector<T> product = incoming * value, zero{};
            lanes.set(dx + at, incoming * (value >= 0 ? lanes.of(aboves) : lanes.of(belows)));
            lanes.set(sum_below, lanes.of(sum_below) + (value >= 0 ? zero : product));
            lanes.set(sum_above, lanes.of(sum_above) + (value >= 0 ? product : zero));
          });
        });
    const auto total_into = [&](const Tensor& tensor, const T* partial) {
      std::vector<double> totals(channels);
      const int64_t runs = layout.runs_per_line();
      for (const T* end = partial + partials; partial < end;) {
        for (double& total : totals) {
          for (int64_t run = 0; run < runs; ++run) total += *partial++;
        }
      }
      std::copy(totals.begin(), totals.end(), write<T>(tensor));
    };
    total_into(negative_gradient, sums_below);
    total_into(positive_gradient, sums_above);
  });
  return {gradient, negative_gradient, positive_gradient};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("piecewise_forward_cpp", TORCH_BOX(&forward));
  library.impl("piecewise_backward_cpp", TORCH_BOX(&backward));
}

}  // namespace gradmark::piecewise
