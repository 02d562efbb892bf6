// The window family's kernels. routing.py declares them and describes the winner map.
#include "pool.h"
#include "tensors.h"

namespace gradmark::window {
namespace {

using Shape = std::vector<int64_t>;

Shape batch_shape(const Tensor& tensor, int64_t pooled_dims) {
  STD_TORCH_CHECK(0 < pooled_dims && pooled_dims <= tensor.dim(), "too many pooled dimensions");
  return {tensor.sizes().begin(), tensor.sizes().end() - pooled_dims};
}

int64_t product(const Shape& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// Calls body.operator()<T, Index>().
template <class Body>
void with_dtypes_of(const Tensor& values, const Tensor& winners, Body body) {
  with_dtype_of(values, [&]<class T>() {
    if (winners.scalar_type() == ScalarType::Int) {
      body.template operator()<T, int32_t>();
    } else {
      body.template operator()<T, int64_t>();
    }
  });
}

std::tuple<Tensor, Tensor> pool(const Tensor& given, Shape geometry, bool is_max) {
  const Tensor input = dense(given);
  Shape shape = batch_shape(input, geometry.size() / Axis::kFields);
  std::vector<Axis> axes;
  int64_t item_size = 1, taps = 1;
  for (size_t at = 0; at + Axis::kFields <= geometry.size(); at += Axis::kFields) {
    const int64_t* field = &geometry[at];
    const Axis axis{field[0], field[1], field[2], field[3], field[4], field[5], field[6]};
    STD_TORCH_CHECK(axis.size == input.size(shape.size()), "the geometry does not fit x");
    axes.push_back(axis);
    shape.push_back(axis.outputs());
    item_size *= axis.size;
    taps = std::min<int64_t>(taps * axis.window, 1 << 16);
  }
  const Tensor values = torch::stable::new_empty(input, shape);
  const Tensor winners =
      allocate_like(values, item_size <= INT32_MAX ? ScalarType::Int : ScalarType::Long);
  if (values.numel() == 0) return {values, winners};
  with_dtypes_of(input, winners, [&]<class T, class Index>() {
    const T* x = read<T>(input);
    T* best = write<T>(values);
    Index* won = write<Index>(winners);
    const int64_t elements = input.numel();
    const auto kernel = is_max ? pool_lines<true, T, Index> : pool_lines<false, T, Index>;
    in_parallel(values.numel() / shape.back(), taps * shape.back(),
                [&](int64_t begin, int64_t end) {
                  kernel(axes, x, elements, item_size, begin, end, best, won);
                });
  });
  return {values, winners};
}

// Unsigned, so that one comparison leaves out both an empty window and a stray position.
bool is_within(int64_t winner, int64_t size) { return uint64_t(winner) < uint64_t(size); }

Tensor gather(const Tensor& given_values, const Tensor& given_winners, int64_t dims) {
  const Tensor values = dense(given_values), winners = dense(given_winners);
  const Shape batch = batch_shape(values, dims);
  STD_TORCH_CHECK(batch == batch_shape(winners, dims), "the winners do not fit the values");
  const Tensor result = allocate_like(winners, values.scalar_type());
  if (result.numel() == 0) return result;
  const int64_t items = product(batch);
  const int64_t size = values.numel() / items, outputs = winners.numel() / items;
  with_dtypes_of(values, winners, [&]<class T, class Index>() {
    const T* from = read<T>(values);
    const Index* won = read<Index>(winners);
    T* to = write<T>(result);
    in_parallel(items, outputs, [=](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        for (int64_t i = item * outputs; i < (item + 1) * outputs; ++i) {
          to[i] = is_within(won[i], size) ? from[item * size + won[i]] : 0;
        }
      }
    });
  });
  return result;
}

Tensor scatter(const Tensor& given_source, const Tensor& given_winners, Shape sizes) {
  const Tensor source = dense(given_source), winners = dense(given_winners);
  require_same_size(source, winners);
  Shape shape = batch_shape(source, sizes.size());
  const int64_t items = product(shape), size = product(sizes);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  const Tensor result = torch::stable::new_empty(source, shape);
  if (result.numel() == 0) return result;
  const int64_t outputs = source.numel() / items;
  with_dtypes_of(source, winners, [&]<class T, class Index>() {
    const T* from = read<T>(source);
    const Index* won = read<Index>(winners);
    T* to = write<T>(result);
    // Item by item: no two threads meet, and the zeros are still in cache when they are added to.
    in_parallel(items, size, [=](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        std::fill_n(to + item * size, size, T(0));
        for (int64_t i = item * outputs; i < (item + 1) * outputs; ++i) {
          if (is_within(won[i], size)) to[item * size + won[i]] += from[i];
        }
      }
    });
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gradmark, CPU, library) {
  library.impl("window_pool_cpp", TORCH_BOX(&pool));
  library.impl("window_gather_cpp", TORCH_BOX(&gather));
  library.impl("window_scatter_cpp", TORCH_BOX(&scatter));
}

}  // namespace gradmark::window
