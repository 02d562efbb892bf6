// With s = 1 / sqrt(mean(x²) + ε) for each row:
//   y = x s w,   dx = s (g w - x s² mean(g w x)),   dw = the sum over rows of g x s.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cmath>
#include <vector>

using torch::stable::Tensor;

double scale_of(const float* x, int64_t length, double epsilon) {
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int64_t i = 0; i < length; ++i) squares += double(x[i]) * x[i];
  return 1 / std::sqrt(squares / length + epsilon);
}

Tensor forward(const Tensor& input, const Tensor& weight, double epsilon) {
  const Tensor output = torch::stable::empty_like(input);
  const float *x = input.const_data_ptr<float>(), *w = weight.const_data_ptr<float>();
  float* y = output.mutable_data_ptr<float>();
  const int64_t length = weight.numel();
  for (const float* end = x + input.numel(); x < end; x += length, y += length) {
    const float scale = scale_of(x, length, epsilon);
    for (int64_t i = 0; i < length; ++i) y[i] = x[i] * scale * w[i];
  }
  return output;
}

std::tuple<Tensor, Tensor> backward(const Tensor& cotangent, const Tensor& input,
                                    const Tensor& weight, double epsilon) {
  const Tensor gradient = torch::stable::empty_like(input);
  const float *g = cotangent.const_data_ptr<float>(), *x = input.const_data_ptr<float>();
  const float* w = weight.const_data_ptr<float>();
  float* dx = gradient.mutable_data_ptr<float>();
  const int64_t length = weight.numel();
  std::vector<double> dw(length);
  for (const float* end = x + input.numel(); x < end; g += length, x += length, dx += length) {
    const double scale = scale_of(x, length, epsilon);
    double along = 0;
#pragma omp simd reduction(+ : along)
    for (int64_t i = 0; i < length; ++i) along += double(g[i]) * w[i] * x[i];
    along *= scale * scale / length;
    for (int64_t i = 0; i < length; ++i) {
      dx[i] = scale * (double(g[i]) * w[i] - x[i] * along);
      dw[i] += g[i] * (x[i] * scale);
    }
  }
  const Tensor weight_gradient = torch::stable::empty_like(weight);
  std::copy(dw.begin(), dw.end(), weight_gradient.mutable_data_ptr<float>());
  return {gradient, weight_gradient};
}

STABLE_TORCH_LIBRARY(rmsnorm, library) {
  library.def("forward(Tensor x, Tensor weight, float epsilon) -> Tensor");
  library.def("backward(Tensor g, Tensor x, Tensor weight, float epsilon) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(rmsnorm, CPU, library) {
  library.impl("forward", TORCH_BOX(&forward));
  library.impl("backward", TORCH_BOX(&backward));
}
