// The corners of a series' concave hull, with almost no branch that depends on the data.
//
// Sweeps drop every point that is no corner beside its neighbours, a vector at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "lanes.h"

namespace gradmark::sorting {

constexpr int kSpare = 2 * kWide + 2;  // the last point, and a vector's overhang

// `count` points, and then the end of the series.
struct Points {
  double* places;
  int64_t* sums;
  int64_t count = 0;

  GRADMARK_INLINE void add(Doubles place, Wholes sum, unsigned chosen) {
    store(places + count, compressed(place, chosen)), store(sums + count, compressed(sum, chosen));
    count += std::popcount(chosen);
  }

  // Of `size` neighbours, whose places count up from `first`.
  GRADMARK_INLINE void add_chosen(double first, const int64_t* given, int64_t size,
                                  uint64_t chosen) {
    Doubles place = lane_numbers<double>() + first;
    for (int64_t i = 0; i < size; i += kWide, chosen >>= kWide, place += kWide) {
      add(place, load(given + i), chosen & kEveryLane);
    }
  }

  GRADMARK_INLINE void end_at(double place, int64_t sum) {
    store(places + count, splat(place)), store(sums + count, splat(sum));
  }
};

// Adds the first point to `to`, and those that lie above the line between their neighbours.
inline Points sweep(const Points from, Points to) {
  to.places[to.count] = from.places[0], to.sums[to.count++] = from.sums[0];
  for (int64_t begin = 1; begin < from.count; begin += kWord) {
    const int64_t size = std::min(kWord, from.count - begin);
    uint64_t corners = 0;
    for (int64_t i = 0, at = begin; i < size; i += kWide, at += kWide) {
      const Wholes sum = load(from.sums + at);
      const Doubles place = load(from.places + at);
      const uint64_t above = where_greater(
          to_doubles(sum - load(from.sums + at - 1)) * (load(from.places + at + 1) - place),
          to_doubles(load(from.sums + at + 1) - sum) * (place - load(from.places + at - 1)));
      corners |= above << i;
    }
    corners &= ~uint64_t{0} >> (kWord - size);
    for (int64_t at = begin; at < begin + size; at += kWide, corners >>= kWide) {
      to.add(load(from.places + at), load(from.sums + at), corners & kEveryLane);
    }
  }
  to.end_at(from.places[from.count], from.sums[from.count]);
  return to;
}

// Sweeps go on while they pay, and leave what they keep in `points`. True if only corners are left.
inline bool thin_out(Points& points, Points& spare) {
  for (int64_t before = INT32_MAX; (before - points.count) * 16 > points.count;) {
    before = points.count;
    spare = std::exchange(points, sweep(points, {spare.places, spare.sums}));
    if (points.count == before) return true;
  }
  return false;
}

// What the sweeps leave seldom pools, so this scan is easy to predict.
inline void finish_hull(Points& points) {
  double* places = points.places;
  int64_t *sums = points.sums, top = 0;
  for (int64_t i = 1; i <= points.count; ++i) {
    while (top > 0 && double(sums[top] - sums[top - 1]) * (places[i] - places[top]) <=
                          double(sums[i] - sums[top]) * (places[top] - places[top - 1])) {
      --top;
    }
    ++top, places[top] = places[i], sums[top] = sums[i];
  }
  points.count = top;
  points.end_at(places[top], sums[top]);
}

}  // namespace gradmark::sorting
