// l2 rows that need no sort, because nearly all of their elements provably share one block.
//
// Order within a block changes neither its results nor its gradient.
#pragma once

#include <numeric>
#include <vector>

#include "solver.h"
#include "sort.h"

namespace gradmark::sorting {

// m values that span at most m/2 ranks always pool. If most of the row lies in such a window, only
// the outliers are sorted, so that heavy tails cost little more than light ones.
template <class T>
class RankShortcut {
 public:
  RankShortcut(double inverse_strength, int64_t length, T sign)
      : model_(inverse_strength, length), length_(length), sign_(sign) {}

  // False if the row needs the full solver, which then overwrites `output` and `plan`.
  bool project(const T* row, T* output, int32_t* plan) {
    const int64_t length = length_;
    const double middle = middle_of(row, length), reach = 0.1875 * length / model_.scale;
    const T low = middle - reach, high = middle + reach;
    double total = 0, inside = 0;
#pragma omp simd reduction(+ : total, inside)
    for (int64_t i = 0; i < length; ++i) {
      const double is_inside = (row[i] >= low) & (row[i] <= high) ? 1 : 0;
      const double offset = row[i] - middle;
      total += is_inside != 0 ? offset : 0, inside += is_inside;
    }
    if (4 * inside < 3 * length || !(2 * (double(high) - low) * model_.scale <= inside)) {
      return false;
    }
    const Block core{0, sign_ * middle, inside,
                     sign_ * total * model_.scale + inside * (inside - 1) / 2};
    if (inside < length) return project_with_outliers(row, low, high, core, output, plan);
    fill(core, row, output);
    std::iota(plan, plan + length, 0);
    plan[0] = ~plan[0];
    return true;
  }

 private:
  using Block = Quadratic<true>::Block;

  void fill(const Block block, const T* __restrict row, T* __restrict output) const {
    const double base = length_ - block.start - block.total / block.count;
    const double first = sign_ * block.first, scale = sign_ * model_.scale;
    for (int64_t i = 0; i < length_; ++i) output[i] = base + (row[i] - first) * scale;
  }

  bool project_with_outliers(const T* row, T low, T high, Block core, T* output, int32_t* plan) {
    const int64_t inside = core.count, count = length_ - inside;
    split(row, low, high, plan);
    if (std::any_of(outliers_.begin(), outliers_.end(), [](T x) { return x != x; })) return false;
    sorted_.resize(count), order_.resize(count);
    sort_rows(outliers_.data(), 1, count, sorted_.data(), order_.data());
    const int64_t above =
        std::count_if(sorted_.begin(), sorted_.end(), [&](T x) { return x > core.first; });
    if (above) std::copy_backward(plan, plan + inside, plan + above + inside);

    blocks_.clear();
    const auto push = [&](Block next) {
      while (!blocks_.empty() && model_.pool(blocks_.back(), next)) blocks_.pop_back();
      blocks_.push_back(next);
    };
    const auto position_of = [&](int64_t k) { return k < above ? k : k + inside; };
    core.start = above;
    for (int64_t k = 0; k <= count; ++k) {
      if (k == above) push(core);
      if (k == count) break;
      plan[position_of(k)] = places_[order_[count - 1 - k]];
      push(model_.single(position_of(k), sorted_[count - 1 - k]));
    }

    const auto holds = [](int64_t at) {
      return [=](const Block& block) { return at < block.start + block.count; };
    };
    fill(*std::find_if(blocks_.begin(), blocks_.end(), holds(above)), row, output);
    auto block = blocks_.begin();
    for (int64_t k = 0; k < count; ++k) {
      block = std::find_if(block, blocks_.end(), holds(position_of(k)));
      output[plan[position_of(k)]] = model_.results(*block)(0, sorted_[count - 1 - k]);
    }
    for (const Block& each : blocks_) plan[int64_t(each.start)] = ~plan[int64_t(each.start)];
    return true;
  }

  // Lists the insiders in `plan`. Outliers are rare, so most runs pass as whole vectors.
  void split(const T* row, T low, T high, int32_t* plan) {
    constexpr int kRun = 32;
    const auto is_inside = [=](T x) { return (x >= low) & (x <= high); };
    outliers_.clear(), places_.clear();
    for (int64_t begin = 0; begin < length_; begin += kRun) {
      const int size = std::min<int64_t>(kRun, length_ - begin);
      int count = 0;
      if (size == kRun) {
#pragma omp simd reduction(+ : count)
        for (int i = 0; i < kRun; ++i) count += is_inside(row[begin + i]);
      }
      if (count == kRun) {
        std::iota(plan, plan + kRun, int32_t(begin));
        plan += kRun;
        continue;
      }
      for (int64_t i = begin; i < begin + size; ++i) {
        if (is_inside(row[i])) [[likely]] {
          *plan++ = i;
        } else {
          outliers_.push_back(sign_ * row[i]), places_.push_back(i);
        }
      }
    }
  }

  Quadratic<true> model_;
  int64_t length_;
  T sign_;
  std::vector<T> outliers_, sorted_;
  std::vector<int32_t> places_, order_;
  std::vector<Block> blocks_;
};

// A sort is one block if its k lowest values fall short of the mean by k(n - k)/2ε, for every k.
// That shortfall is concave in k, so its peak, at the values below the mean, bounds all the others.
template <class T>
class SortShortcut {
 public:
  SortShortcut(double inverse_strength, int64_t length, T sign)
      : inverse_(inverse_strength), length_(length), sign_(sign) {}

  bool project(const T* __restrict row, T* __restrict output, int32_t* __restrict plan) const {
    const int32_t length = length_;
    const double first = row[0];
    double total = 0, shortfall = 0, below = 0;
#pragma omp simd reduction(+ : total)
    for (int32_t i = 0; i < length; ++i) total += row[i] - first;
    if (!std::isfinite(total)) return false;
    const double mean = total / length;
#pragma omp simd reduction(+ : shortfall, below)
    for (int32_t i = 0; i < length; ++i) {
      const double gap = mean - (row[i] - first);
      shortfall += gap > 0 ? gap : 0, below += gap > 0 ? 1.0 : 0.0;
    }
    if (total == 0 && below == 0) {  // a constant row, in which nothing pools
      for (int32_t i = 0; i < length; ++i) output[i] = row[i], plan[i] = ~i;
      return true;
    }
    if (!(2 * shortfall >= std::max(below, length - below) * length * inverse_)) return false;
    const double base = first + mean, centre = (length - 1) / 2.0, step = sign_ * inverse_;
    for (int32_t i = 0; i < length; ++i) output[i] = base + (i - centre) * step, plan[i] = i;
    plan[0] = ~plan[0];
    return true;
  }

 private:
  double inverse_;
  int64_t length_;
  T sign_;
};

}  // namespace gradmark::sorting
