// The steps of stepwise.py as tensor calls from C++: as they are, and with fewer temporaries.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS  // with per-operator headers, this halves the build

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

namespace gradmark::piecewise {
namespace {

using at::Tensor;
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

std::tuple<Tensor, Tensor> forward(const Tensor& x, const Tensor& negative,
                                   const Tensor& positive) {
  const Tensor mask = x.ge(0);
  return {x.mul(at::where(mask, positive, negative)).contiguous(), mask.contiguous()};
}

Gradients backward(const Tensor& cotangent, const Tensor& x, const Tensor& negative,
                   const Tensor& positive, const Tensor& mask) {
  const Tensor product = cotangent.mul(x);
  return {cotangent.mul(at::where(mask, positive, negative)).contiguous(),
          at::where(mask, 0, product).sum_to_size(negative.sizes()).contiguous(),
          at::where(mask, product, 0).sum_to_size(positive.sizes()).contiguous()};
}

std::tuple<Tensor, Tensor> lean_forward(const Tensor& x, const Tensor& negative,
                                        const Tensor& positive) {
  const Tensor mask = x.ge(0).contiguous();
  return {at::where(mask, positive, negative).mul_(x).contiguous(), mask};
}

// One buffer holds each side's products in turn, and at last the gradient of x.
Gradients lean_backward(const Tensor& cotangent, const Tensor& x, const Tensor& negative,
                        const Tensor& positive, const Tensor& mask) {
  Tensor buffer = at::empty(x.sizes(), x.options());
  const Tensor zero = x.new_zeros({});
  const auto total = [&](const Tensor& slope) {
    return buffer.sum_to_size(slope.sizes()).clone(at::MemoryFormat::Contiguous);
  };
  at::where_out(buffer, mask, zero, at::mul_out(buffer, cotangent, x));
  const Tensor negative_gradient = total(negative);
  at::where_out(buffer, mask, at::mul_out(buffer, cotangent, x), zero);
  const Tensor positive_gradient = total(positive);
  at::where_out(buffer, mask, positive, negative).mul_(cotangent);
  return {buffer, negative_gradient, positive_gradient};
}

}  // namespace

TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("piecewise_forward_cpp_aten", &forward);
  library.impl("piecewise_backward_cpp_aten", &backward);
  library.impl("piecewise_forward_cpp_lean", &lean_forward);
  library.impl("piecewise_backward_cpp_lean", &lean_backward);
}

}  // namespace gradmark::piecewise
