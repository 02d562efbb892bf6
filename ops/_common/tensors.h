// What the kernels need from torch, through its stable ABI.
#pragma once

#define TORCH_TARGET_VERSION 0x020a000000000000  // 2.10

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace gradmark {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// Of a dense CPU tensor. `new_empty` would look its operator up by name in every call.
inline Tensor allocate_like(const Tensor& tensor, std::optional<ScalarType> dtype = std::nullopt) {
  const auto sizes = tensor.sizes();
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int64_t dim = tensor.dim() - 1; dim > 0; --dim) {
    strides[dim - 1] = strides[dim] * std::max<int64_t>(sizes[dim], 1);
  }
  namespace abi = torch::stable::detail;
  const auto code = abi::to<int32_t>(abi::from(dtype.value_or(tensor.scalar_type())));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), code,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// Both check that the tensor's dtype is T.
template <class T>
const T* read(const Tensor& tensor) {
  return tensor.const_data_ptr<T>();
}

template <class T>
T* write(const Tensor& tensor) {
  return tensor.mutable_data_ptr<T>();
}

inline void require_same_size(const Tensor& first, const Tensor& second) {
  STD_TORCH_CHECK(first.numel() == second.numel(), "tensors differ in size");
}

inline void require_one_per_row(const Tensor& each, const Tensor& rows) {
  STD_TORCH_CHECK(rows.dim() > 0 && each.numel() * rows.size(rows.dim() - 1) == rows.numel(),
                  "expected one element for each row");
}

// Calls body.operator()<float>() or <double>().
template <class Body>
void with_dtype_of(const Tensor& tensor, Body body) {
  if (tensor.scalar_type() == ScalarType::Double) {
    body.template operator()<double>();
  } else {
    body.template operator()<float>();
  }
}

// Calls body(begin, end) on shares of the tasks. `cost` is one task's, in elements streamed.
template <class Body>
void in_parallel(int64_t tasks, int64_t cost, const Body& body) {
  constexpr int64_t kWorthAThread = 1 << 15;
  if (tasks > 0) {
    torch::stable::parallel_for(0, tasks, ceil_div(kWorthAThread, std::max<int64_t>(cost, 1)),
                                body);
  }
}

// Calls body(begin, end) on fixed runs of elements. Which of them fall in a vector loop's scalar
// remainder, which may round differently, then does not depend on the thread count.
template <class Body>
void in_tiles(int64_t elements, const Body& body) {
  constexpr int64_t kTile = 1 << 12;
  in_parallel(ceil_div(elements, kTile), kTile, [&](int64_t first, int64_t last) {
    body(first * kTile, std::min(last * kTile, elements));
  });
}

// Uninitialised working memory, which std::vector would spend a pass zeroing.
template <class T>
std::unique_ptr<T[]> scratch(int64_t count) {
  return std::unique_ptr<T[]>(new T[count]);
}

}  // namespace gradmark
