// softsign's two passes. torch's stable ABI builds in seconds; <torch/extension.h> works too.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cmath>

using torch::stable::Tensor;

template <class T>
Tensor forward_in(const Tensor& input) {
  const Tensor output = torch::stable::empty_like(input);
  const T* x = input.const_data_ptr<T>();
  T* y = output.mutable_data_ptr<T>();
  for (int64_t i = 0, count = input.numel(); i < count; ++i) y[i] = x[i] / (1 + std::abs(x[i]));
  return output;
}

template <class T>
Tensor backward_in(const Tensor& cotangent, const Tensor& input) {
  const Tensor gradient = torch::stable::empty_like(input);
  const T *g = cotangent.const_data_ptr<T>(), *x = input.const_data_ptr<T>();
  T* dx = gradient.mutable_data_ptr<T>();
  for (int64_t i = 0, count = input.numel(); i < count; ++i) {
    const T scale = 1 / (1 + std::abs(x[i]));
    dx[i] = g[i] * scale * scale;
  }
  return gradient;
}

bool is_double(const Tensor& x) { return x.scalar_type() == torch::headeronly::ScalarType::Double; }

Tensor forward(const Tensor& x) {
  return is_double(x) ? forward_in<double>(x) : forward_in<float>(x);
}

Tensor backward(const Tensor& cotangent, const Tensor& x) {
  return is_double(x) ? backward_in<double>(cotangent, x) : backward_in<float>(cotangent, x);
}

// The library's name is the one that load_extension is given.
STABLE_TORCH_LIBRARY(softsign, library) {
  library.def("forward(Tensor x) -> Tensor");
  library.def("backward(Tensor cotangent, Tensor x) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(softsign, CPU, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
}
