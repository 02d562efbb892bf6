// The surrogates' backward passes, each in one sweep over memory.
#include <string>

#include "normal.h"
#include "tensors.h"

namespace gradmark::surrogate {
namespace {

constexpr double kFloor = 1e-9;

template <class T>
T at_least_floor(T total) {
  return total < T(kFloor) ? T(kFloor) : total;
}

template <class T>
struct Shares {
  T first, second;
};

template <class T>
Shares<T> gauss_shares(T a, T b, T sigma) {
  const T tail = upper_tail(a == b ? T(0) : std::abs(a - b) / sigma);
  return {a > b ? 1 - tail : tail, a > b ? tail : 1 - tail};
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
#pragma omp simd
        for (int64_t i = begin; i < end; ++i) {
          const T incoming = g[i];
          da[i] = incoming * shares_of(a[i], b[i]).first;
          db[i] = incoming * shares_of(a[i], b[i]).second;
        }
      });
    };
    if (op == "gauss_max") {
      share_out([sigma = T(sigma)](T a, T b) { return gauss_shares(a, b, sigma); });
    } else if (op == "max_proportional") {
      share_out([](T a, T b) {
        const T total = at_least_floor(a + b);
        return Shares<T>{a / total, b / total};
      });
    } else {
      share_out([](T, T) { return Shares<T>{0.5, 0.5}; });
    }
  });
  return {first_gradient, second_gradient};
}

template <class Term>
double sum_of(int64_t length, Term term) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < length; ++i) total += term(i);
  return total;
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
      const double sum = sum_of(length, [=](int64_t i) { return a[i]; });
      const double total = clamped ? at_least_floor(sum) : sum, incoming = g[row];
      const double factor = incoming / total;
      if (total == 0) {
        std::fill_n(da, length, incoming / length);
      } else if (std::isnormal(T(factor))) {
        for (int64_t i = 0; i < length; ++i) da[i] = a[i] * T(factor);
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
      const double first = g[0];
      const double mean = sum_of(length, [=](int64_t i) { return g[i] - first; }) / length;
      const auto centred = [=](int64_t i) { return g[i] - first - mean; };
      const double variance = sum_of(length, [=](int64_t i) { return centred(i) * centred(i); }) /
                              std::max<int64_t>(length - 1, 1);
      const double factor = 1 / (scale * ((by_std ? std::sqrt(variance) : variance) + kFloor));
      for (int64_t i = 0; i < length; ++i) da[i] = centred(i) * factor;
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
