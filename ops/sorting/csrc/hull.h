// The l2 projection of a sorted float row, with almost no branch that depends on the data.
//
// Blocks end at the corners of the concave hull of the targets' running sum. Sweeps drop every
// point that is no corner beside its neighbours, a vector at a time, where solver.h misses a branch
// for most blocks. The sums are in fixed point, so their differences are exact.
#pragma once

#include <bit>
#include <cmath>

#include "lanes.h"
#include "plan.h"
#include "tensors.h"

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

template <bool kRank>
class Hull {
 public:
  Hull(double strength, int64_t length, int64_t most_rows)
      : length_(length),
        room_(length * most_rows + kSpare),
        strength_(strength),
        places_(scratch<double>(2 * room_)),
        sums_(scratch<int64_t>(2 * room_)) {}

  // False, with nothing done, if fixed point cannot hold these rows more finely than float needs.
  // Short rows go through as one series, so that a sweep's end is mispredicted once for them all.
  bool project(const float* ordered, int64_t rows, double sign, float* output, int32_t* plan) {
    // Targets are in steps: what one position adds to them. Each row's lie wholly below the last's.
    const int64_t length = length_, total = rows * length;
    const double scale = kRank ? 1 / strength_ : strength_;
    double widest = 0;
    for (int64_t at = 0; at < total; at += length) {
      const double spread = std::abs(double(ordered[at + length - 1]) - ordered[at]);
      if (!std::isfinite(spread)) return false;
      widest = std::max(widest, spread);
    }
    const double drop = std::ceil(widest * scale) + length + 1;
    double room = std::min(0x1p50, 0x1p62 / total) / (drop * rows), centre = 0;
    const double needed = 0x1p27 / std::max(length * 0x1p-15, 1.0);
    if (rows == 1 && room < needed) {  // a closer bound, with the targets taken from the middle one
      const auto target = [=](int32_t i) {
        return (ordered[i] - double(ordered[0])) * scale + (kRank ? i : -i);
      };
      centre = std::round(target(length / 2));
      double mass = length;
#pragma omp simd reduction(+ : mass)
      for (int32_t i = 0; i < int32_t(length); ++i) mass += std::abs(target(i) - centre);
      room = std::min(0x1p49 / drop, 0x1p62 / mass);
    }
    if (!(room >= needed)) return false;
    // A power of two, so that round numbers stay exact and equal neighbours do pool.
    const double quanta = std::bit_cast<double>(std::bit_cast<uint64_t>(room) >> 52 << 52);
    const Targets targets{scale, quanta, drop * quanta, kRounder - centre * quanta};

    Points corners{places_.get(), sums_.get()}, spare{&places_[room_], &sums_[room_]};
    gather_points(ordered, rows, targets, corners);
    if (!thin_out(corners, spare)) finish_hull(corners);
    double* means = spare.places;
    for (int64_t block = 0; block < corners.count; block += kWide) {
      const Wholes rise = load(corners.sums + block + 1) - load(corners.sums + block);
      const Doubles run = load(corners.places + block + 1) - load(corners.places + block);
      store(means + block, to_doubles(rise) / run);
    }
    scatter(0, corners.count, plan, [=](int64_t block) {
      return std::pair(int64_t(corners.places[block]), ~plan[int64_t(corners.places[block])]);
    });
    write_results(ordered, rows, targets, means, sign, output, plan);
    return true;
  }

 private:
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  static constexpr double kRounder = 0x1.8p52;
  static constexpr int64_t kRun = 1024;  // elements whose points stay in the first cache

  struct Targets {
    double scale, quanta, drop, base;

    // In quanta, plus kRounder.
    GRADMARK_INLINE Doubles of(Doubles values, double origin, Doubles position, int64_t row) const {
      const Doubles steps = (values - origin) * scale + (kRank ? position : -position);
      return steps * quanta + (base - row * drop);
    }
  };

  // The running sum before each element whose target is below the one before it.
  void gather_points(const float* ordered, int64_t rows, const Targets targets, Points& all) const {
    const int64_t length = length_;
    alignas(64) double places[2][kRun + kSpare];
    alignas(64) int64_t sums[2][kRun + kSpare];
    Points found = all;
    Wholes total{};
    for (int64_t row = 0; row < rows; ++row) {
      const float* values = ordered + row * length;
      const double origin = values[0], before = row * length;
      Doubles position = lane_numbers<double>();
      for (int64_t begin = 0; begin < length; begin += kRun) {
        const int64_t end = std::min(begin + kRun, length);
        Points run = length > kRun ? Points{places[0], sums[0]} : found;
        Doubles previous = splat(double(INFINITY));
        for (int64_t first = begin; first < end; first += kWord) {
          const int64_t size = std::min(kWord, end - first);
          Wholes sums_before[kWord / kWide];
          uint64_t falls = 0;
          Doubles place = position + before;
          in_vectors(0, size, [&](int64_t i, int count) {
            const Doubles target =
                targets.of(load_as_doubles(values + first + i, count), origin, position, row);
            Wholes terms = (Wholes)((Vector<uint64_t>)target - std::bit_cast<uint64_t>(kRounder));
            terms = count < kWide ? kept(terms, first_lanes(count)) : terms;
            const Wholes sum = running_sums(terms);
            sums_before[i / kWide] = total + sum - terms;
            falls |= uint64_t{where_greater(shifted<1>(previous, target), target)} << i;
            total += last_lane(sum), previous = target, position += kWide;
          });
          falls &= ~uint64_t{0} >> (kWord - size);
          for (int64_t i = 0; i < size; i += kWide, falls >>= kWide, place += kWide) {
            run.add(place, sums_before[i / kWide], falls & kEveryLane);
          }
        }
        run.end_at(before + end, total[0]);
        if (length > kRun) {
          Points other{places[1], sums[1]};
          thin_out(run, other);
          run = sweep(run, found);
        }
        found = run;
      }
    }
    all = found;
  }

  void write_results(const float* ordered, int64_t rows, const Targets targets,
                     const double* of_blocks, double sign, float* output,
                     const int32_t* plan) const {
    const int64_t length = length_;
    const double unit = 1 / (kRank ? targets.quanta : targets.quanta * strength_);
    alignas(64) float results[kRun];
    Spreader means(of_blocks);
    for (int64_t row = 0; row < rows; ++row, ordered += length, output += length, plan += length) {
      const double origin = ordered[0];
      Doubles position = lane_numbers<double>();
      for (int64_t begin = 0; begin < length; begin += kRun) {
        const int64_t end = std::min(begin + kRun, length);
        in_vectors(begin, end, [&](int64_t at, int count) {
          const Doubles values = load_as_doubles(ordered + at, count);
          const Doubles target = targets.of(values, origin, position, row) - kRounder;
          const Doubles shift = (target - means.along(starts_among(plan + at, count))) * unit;
          store_as(results + at - begin,
                   kRank ? double(length) - position + shift : sign * (values - shift));
          position += kWide;
        });
        if constexpr (kRank) {
          put_in_place(plan + begin, results, end - begin, output);
        } else {
          std::copy_n(results, end - begin, output + begin);
        }
      }
    }
  }

  int64_t length_, room_;
  double strength_;
  std::unique_ptr<double[]> places_;
  std::unique_ptr<int64_t[]> sums_;
};

}  // namespace gradmark::sorting
