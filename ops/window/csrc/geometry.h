// Where the windows lie. geometry.py checks the numbers, and gives them in this order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace gradmark::window {

// One tap of the window, along a line of outputs: those at which it meets an element.
struct Sweep {
  int64_t output, source, count;
};

struct Axis {
  int64_t size, window, stride, low, high, base_dilation, window_dilation;
  static constexpr size_t kFields = 7;

  int64_t outputs() const {
    const int64_t padded = std::max<int64_t>((size - 1) * base_dilation + 1, 0) + low + high;
    const int64_t span = (window - 1) * window_dilation + 1;
    return padded < span ? 0 : (padded - span) / stride + 1;
  }

  // The element under this tap of this output's window, or -1.
  int64_t source(int64_t output, int64_t tap) const {
    const int64_t place = output * stride + tap * window_dilation - low;
    if (base_dilation == 1) return place >= 0 && place < size ? place : -1;
    const bool is_real = place >= 0 && place % base_dilation == 0 && place / base_dilation < size;
    return is_real ? place / base_dilation : -1;
  }

  // From one element that a tap meets to the next.
  int64_t output_step() const { return base_dilation / std::gcd(stride, base_dilation); }
  int64_t source_step() const { return stride / std::gcd(stride, base_dilation); }

  std::vector<Sweep> sweeps() const {
    std::vector<Sweep> found;
    const int64_t length = outputs();
    for (int64_t tap = 0; tap < window; ++tap) {
      int64_t first = std::max<int64_t>((low - tap * window_dilation) / stride, 0);
      const int64_t last_try = std::min(first + output_step() + 1, length);
      while (first < last_try && source(first, tap) < 0) ++first;
      if (first >= last_try) continue;
      const int64_t from = source(first, tap);
      const int64_t more =
          std::min((length - 1 - first) / output_step(), (size - 1 - from) / source_step());
      found.push_back({first, from, more + 1});
    }
    return found;
  }
};

// Walks the output lines in order, and lists the input lines that each one's windows cover.
class LineWalker {
 public:
  LineWalker(const std::vector<Axis>& axes, int64_t line) : axes_(axes) {
    for (size_t dim = 0; dim + 1 < axes.size(); ++dim) limits_.push_back(axes[dim].outputs());
    place_.resize(limits_.size());
    for (size_t dim = limits_.size(); dim-- > 0; line /= limits_[dim]) {
      place_[dim] = line % limits_[dim];
    }
    item = line;
  }

  // Calls visit(offset within the item) for each input line, in row-major order.
  template <class Visit>
  void for_each_source(const Visit& visit, size_t dim = 0, int64_t offset = 0) const {
    if (place_.empty()) return visit(0);
    const Axis& axis = axes_[dim];
    for (int64_t tap = 0; tap < axis.window; ++tap) {
      const int64_t source = axis.source(place_[dim], tap);
      if (source < 0) continue;
      const int64_t start = (offset + source) * axes_[dim + 1].size;
      dim + 1 == place_.size() ? visit(start) : for_each_source(visit, dim + 1, start);
    }
  }

  void advance() {
    for (size_t dim = place_.size(); dim-- > 0; place_[dim] = 0) {
      if (++place_[dim] < limits_[dim]) return;
    }
    ++item;
  }

  int64_t item;

 private:
  const std::vector<Axis>& axes_;
  std::vector<int64_t> limits_, place_;
};

}  // namespace gradmark::window
