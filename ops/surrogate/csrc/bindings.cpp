// The surrogates' backward passes, each in one sweep over memory.
#include <limits>
#include <string>

#include "normal.h"
#include "tensors.h"

namespace gradmark::surrogate {
namespace {

constexpr double kFloor = 1e-9;
constexpr int64_t kAheadBytes = 4096;

template <class T>
struct Shares {
  Vector<T> first, second;
};

template <class T>
GRADMARK_INLINE Shares<T> gauss_shares(Vector<T> a, Vector<T> b, T inverse_sigma) {
  const Vector<T> gap = a == b ? Vector<T>{} : (a > b ? a - b : b - a);  // equal infinities tie
  const Vector<T> tail = upper_tail(gap * inverse_sigma);
  return {a > b ? 1 - tail : tail, a > b ? tail : 1 - tail};
}

template <class T>
GRADMARK_INLINE Shares<T> proportional_shares(Vector<T> a, Vector<T> b) {
  const auto overflows = a + b > std::numeric_limits<T>::max();
  a = overflows ? a / 2 : a, b = overflows ? b / 2 : b;
  const Vector<T> total = a + b < T(kFloor) ? splat(T(kFloor)) : a + b;
  return {a / total, b / total};
}

std::tuple<Tensor, Tensor> binary_backward(const Tensor& given_cotangent,
                                           const std::optional<Tensor>& given_a,
                                           const std::optional<Tensor>& given_b, std::string op,
                                           double sigma) {
  const Tensor cotangent = dense(given_cotangent);
  const Tensor first = given_a ? dense(*given_a) : cotangent;
  const Tensor second = given_b ? dense(*given_b) : cotangent;
  require_same_size(cotangent, first);
  require_same_size(cotangent, second);
  const Tensor first_gradient = allocate_like(cotangent);
  const Tensor second_gradient = allocate_like(cotangent);
  with_dtype_of(cotangent, [&]<class T>() {
    const T *g = read<T>(cotangent), *a = read<T>(first), *b = read<T>(second);
    T *da = write<T>(first_gradient), *db = write<T>(second_gradient);
    const auto share_out = [&](auto shares_of) {
      in_tiles(cotangent.numel(), [=](int64_t begin, int64_t end) {
        for_each_vector<T>(begin, end, [=](auto lanes) {
          const Vector<T> incoming = lanes.of(g);
          const Shares<T> shares = shares_of(lanes.of(a), lanes.of(b));
          lanes.set(da, incoming * shares.first);
          lanes.set(db, incoming * shares.second);
        });
      });
    };
    if (op == "gauss_max") {
      const T inverse = 1 / sigma;
      share_out([=](Vector<T> a, Vector<T> b) { return gauss_shares<T>(a, b, inverse); });
    } else if (op == "max_proportional") {
      share_out([](Vector<T> a, Vector<T> b) { return proportional_shares<T>(a, b); });
    } else {
      share_out([](Vector<T>, Vector<T>) { return Shares<T>{splat(T(0.5)), splat(T(0.5))}; });
    }
  });
  return {first_gradient, second_gradient};
}

struct Moments {
  double sum = 0, squares = 0;
};

// Of the row less `origin`, in double. Four sums at a time, since one would wait on each addition.
template <class T>
GRADMARK_INLINE Moments moments_of(const T* row, int64_t length, double origin) {
  constexpr int kWide = kLanes<double>;
  Vector<double> sums[4] = {}, squares[4] = {};
  int64_t i = 0;
  for (; i + 4 * kWide <= length; i += 4 * kWide) {
    for (int k = 0; k < 4; ++k) {
      const auto offsets =
          __builtin_convertvector((load<T, kWide>(row + i + k * kWide)), Vector<double>) - origin;
      sums[k] += offsets, squares[k] += offsets * offsets;
    }
  }
  Moments found{sum_of_lanes<double>(sums[0] + sums[1] + sums[2] + sums[3]),
                sum_of_lanes<double>(squares[0] + squares[1] + squares[2] + squares[3])};
  for (; i < length; ++i)
    found.sum += row[i] - origin, found.squares += (row[i] - origin) * (row[i] - origin);
  return found;
}

// Copies a row to `scaled`, times a power of two that keeps its squares finite, and returns that.
template <class T>
double scale_down(const T* row, int64_t length, T* scaled) {
  double largest = 1;
  for (int64_t i = 0; i < length; ++i) largest = std::max<double>(largest, std::abs(row[i]));
  const int excess = std::isfinite(largest) ? std::max(std::ilogb(largest) - 32, 0) : 0;
  const double factor = std::ldexp(1.0, -excess);
  for (int64_t i = 0; i < length; ++i) scaled[i] = row[i] * factor;
  return factor;
}

// Prefetches, so that the next row is read while this one is written, and no store waits at a page.
template <class T, class Change>
GRADMARK_INLINE void map_row(const T* row, T* output, int64_t length, Change change) {
  for_each_vector<T>(0, length, [=](auto lanes) {
    __builtin_prefetch(row + length + lanes.at, 0, 2);
    __builtin_prefetch(output + lanes.at + kAheadBytes / sizeof(T), 1, 3);
    lanes.set(output, change(lanes.of(row)));
  });
}

// Calls body(row, its input, its output, length) for each row of the last dimension.
template <class T, class Body>
void for_each_row(const Tensor& input, const Tensor& output, Body body) {
  if (input.numel() == 0) return;
  const int64_t length = input.size(input.dim() - 1);
  const T* in = read<T>(input);
  T* out = write<T>(output);
  in_parallel(input.numel() / length, length, [=](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      body(row, in + row * length, out + row * length, length);
    }
  });
}

Tensor proportional_backward(const Tensor& given_cotangent, const Tensor& given_rows,
                             bool clamped) {
  const Tensor cotangent = dense(given_cotangent), rows = dense(given_rows);
  require_one_per_row(cotangent, rows);
  const Tensor gradient = allocate_like(rows);
  with_dtype_of(rows, [&]<class T>() {
    const T* g = read<T>(cotangent);
    for_each_row<T>(rows, gradient, [=](int64_t row, const T* a, T* da, int64_t length) {
      double sum = moments_of(a, length, 0).sum, floor = kFloor;
      if (!std::isfinite(sum)) {
        floor *= scale_down(a, length, da);
        a = da, sum = moments_of(a, length, 0).sum;
      }
      const double total = clamped && sum < floor ? floor : sum, incoming = g[row];
      const double factor = incoming / total;
      if (total == 0) {
        std::fill_n(da, length, incoming / length);
      } else if (std::isnormal(T(factor))) {
        map_row(a, da, length, [=](Vector<T> values) { return values * T(factor); });
      } else {
        for (int64_t i = 0; i < length; ++i) da[i] = incoming * (a[i] / total);
      }
    });
  });
  return gradient;
}

Tensor normalize_backward(const Tensor& given_cotangent, double scale, bool by_std) {
  const Tensor cotangent = dense(given_cotangent), gradient = allocate_like(cotangent);
  with_dtype_of(cotangent, [&]<class T>() {
    for_each_row<T>(cotangent, gradient, [=](int64_t, const T* g, T* da, int64_t length) {
      // Relative to the first element, so that a constant row gives exactly 0.
      Moments moments = moments_of(g, length, g[0]);
      double unit = 1;
      if (!(moments.squares < 1e290)) {
        unit = scale_down(g, length, da);
        g = da, moments = moments_of(g, length, g[0]);
      }
      const double first = g[0], mean = moments.sum / length;
      const T centre = first + mean, rest = (first - centre) + mean;
      // Sums in double have bits to spare for float, but double needs a pass about the mean.
      const double squares = sizeof(T) == 4
                                 ? moments.squares - mean * moments.sum
                                 : moments_of(g, length, centre).squares - length * rest * rest;
      const double variance = (squares < 0 ? 0 : squares) / std::max<int64_t>(length - 1, 1);
      const double spread =
          (by_std ? std::sqrt(variance) : variance) + kFloor * unit * (by_std ? 1 : unit);
      const double factor = 1 / (scale * spread);
      if (unit == 1 && squares < 1e70 && std::isnormal(T(factor))) {
        map_row(g, da, length,
                [=](Vector<T> values) { return (values - centre - rest) * T(factor); });
      } else {
        for (int64_t i = 0; i < length; ++i) {
          da[i] = (g[i] - first - mean) / spread / scale * (by_std ? 1 : unit);
        }
      }
    });
  });
  return gradient;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("surrogate_binary_backward_cpp", TORCH_BOX(&binary_backward));
  library.impl("surrogate_proportional_backward_cpp", TORCH_BOX(&proportional_backward));
  library.impl("surrogate_normalize_backward_cpp", TORCH_BOX(&normalize_backward));
}

}  // namespace gradmark::surrogate
