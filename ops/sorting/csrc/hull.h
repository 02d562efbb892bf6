// The l2 projection of a sorted float row, with almost no branch that depends on the data.
//
// Blocks end at the corners of the concave hull of the targets' running sum. Those are found a
// vector at a time, where solver.h misses a branch for most blocks. The sums are in fixed point, so
// their differences are exact.
#pragma once

#include <bit>
#include <cmath>

#include "corners.h"
#include "lanes.h"
#include "plan.h"
#include "tensors.h"

namespace gradmark::sorting {

template <bool kRank>
class Hull {
 public:
  Hull(double strength, int64_t length, int64_t most_rows)
      : length_(length),
        room_(length * most_rows + kSpare),
        strength_(strength),
        places_(scratch<double>(2 * room_)),
        sums_(scratch<int64_t>(2 * room_)),
        pieces_(scratch<Piece>(ceil_div(length, kPiece))) {}

  // False, with nothing done, if fixed point cannot hold these rows more finely than float needs.
  // Short rows go through as one series, so that a sweep's end is mispredicted once for them all.
  bool project(const float* input, const float* ordered, int64_t rows, double sign, float* output,
               int32_t* plan) {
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
    if (is_long()) {
      find_buried_pieces(ordered, targets, spare);
      corners = gather_long_row(ordered, targets, corners);
    } else {
      corners = gather_short_rows(ordered, rows, targets, corners);
    }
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
    const Results results{targets, 1 / (kRank ? quanta : quanta * strength_), sign, output, plan};
    if (!is_long()) {
      write_results(ordered, rows, 0, length, means, results);
      return true;
    }
    const double* places = corners.places;
    const int64_t middle =
        std::upper_bound(places, places + corners.count, length / 2) - places - 1;
    const int64_t begin = places[middle], end = places[middle + 1];
    if (2 * (end - begin) < length) {
      write_results(ordered, 1, 0, length, means, results);
      return true;
    }
    write_largest_block(input, ordered[0], centre * quanta + means[middle], results);
    write_results(ordered, 1, 0, begin, means, results);
    write_results(ordered, 1, end, length, means + middle + 1, results);
    return true;
  }

 private:
  // Adding this rounds to a whole number, and leaves that number in the low bits.
  static constexpr double kRounder = 0x1.8p52;
  static constexpr int64_t kRun = 1024;  // elements whose points stay in the first cache
  static constexpr int64_t kPiece = 32;
  static constexpr double kRoundings = 0x1p13;  // of sums below 2^63, as doubles

  struct Targets {
    double scale, quanta, drop, base;

    // In quanta, plus kRounder.
    GRADMARK_INLINE Doubles of(Doubles values, double origin, Doubles position, int64_t row) const {
      const Doubles steps = (values - origin) * scale + (kRank ? position : -position);
      return steps * quanta + (base - row * drop);
    }
  };

  struct Results {
    Targets targets;
    double unit, sign;  // unit: what a quantum comes to in a result
    float* output;
    const int32_t* plan;
  };

  struct Piece {
    int64_t total;
    bool is_buried;  // so far below the hull that it holds no corner
  };

  // Such rows come one at a time.
  bool is_long() const { return room_ - kSpare == length_; }

  GRADMARK_INLINE static Wholes terms_of(Doubles target, int count) {
    const auto terms = (Wholes)((Vector<uint64_t>)target - std::bit_cast<uint64_t>(kRounder));
    return count < kWide ? kept(terms, first_lanes(count)) : terms;
  }

  // The hull of the pieces' ends lies below the true one. The values are sorted, which bounds how
  // far the sum can bulge between those ends.
  void find_buried_pieces(const float* ordered, const Targets targets, Points ends) const {
    const int64_t length = length_, count = ceil_div(length, kPiece);
    Piece* const pieces = pieces_.get();
    const double origin = ordered[0];
    Doubles position = lane_numbers<double>();
    int64_t sum = 0;
    for (int64_t piece = 0, first = 0; piece < count; ++piece, first += kPiece) {
      Wholes terms{};
      in_vectors(first, std::min(first + kPiece, length), [&](int64_t at, int size) {
        terms +=
            terms_of(targets.of(load_as_doubles(ordered + at, size), origin, position, 0), size);
        position += kWide;
      });
      ends.places[piece] = first, ends.sums[piece] = sum;
      sum += pieces[piece].total = sum_of_lanes<int64_t>(terms);
    }
    ends.count = count;
    ends.end_at(length, sum);
    finish_hull(ends);
    for (int64_t edge = 0, first = 0; edge < ends.count; ++edge) {
      const double begin = ends.places[edge], end = ends.places[edge + 1];
      const double slope = double(ends.sums[edge + 1] - ends.sums[edge]) / (end - begin);
      double depth = 0;
      for (int64_t risen = 0; first < end; first += kPiece) {
        const int64_t last = std::min(first + kPiece, length) - 1;
        const double fall =
            kRank ? (double(ordered[first]) - ordered[last]) * targets.scale : kPiece / 2;
        const double bulge = (fall * kPiece / 4 + 1) * targets.quanta + kRoundings;
        Piece& piece = pieces[first / kPiece];
        const double before =
            std::exchange(depth, slope * (last + 1 - begin) - (risen += piece.total));
        piece.is_buried = std::min(before, depth) > bulge;
      }
    }
  }

  // Where a walk along the rows has got to.
  struct Walk {
    Targets targets;
    Wholes total{};
    Doubles position = lane_numbers<double>(), previous = splat(double(INFINITY));

    // Stores the running sum before each element. Returns a bit for each whose target is below the
    // one before it, as only those can be corners.
    GRADMARK_INLINE uint64_t over(const float* values, int64_t size, double origin, int64_t row,
                                  int64_t* sums_before) {
      uint64_t falls = 0;
      in_vectors(0, size, [&](int64_t i, int count) {
        const Doubles target =
            targets.of(load_as_doubles(values + i, count), origin, position, row);
        const Wholes terms = terms_of(target, count), sum = running_sums(terms);
        store(sums_before + i, total + sum - terms);
        falls |= uint64_t{where_greater(shifted<1>(previous, target), target)} << i;
        total += last_lane(sum), previous = target, position += kWide;
      });
      return falls & ~uint64_t{0} >> (kWord - size);
    }
  };

  Points gather_short_rows(const float* ordered, int64_t rows, const Targets targets,
                           Points found) const {
    const int64_t length = length_;
    // No point below a chord is a corner. A rank's largest block tends to leave out the row's ends.
    const int64_t from = kRank ? length / 6 : 0, to = length - from;
    uint64_t outside[kRun / kWord]{}, falls[kRun / kWord];
    for (int64_t i = 0; i < length; ++i)
      outside[i / kWord] |= uint64_t{i <= from || i >= to} << i % kWord;
    alignas(64) int64_t sums[kRun + kSpare];
    Walk walk{targets};
    for (int64_t row = 0; row < rows; ++row, ordered += length) {
      walk.position = lane_numbers<double>(), walk.previous = splat(double(INFINITY));
      for (int64_t first = 0; first < length; first += kWord) {
        const int64_t size = std::min(kWord, length - first);
        falls[first / kWord] = walk.over(ordered + first, size, ordered[0], row, sums + first);
      }
      sums[length] = walk.total[0];
      const int64_t slope = int64_t(double(sums[to] - sums[from]) / (to - from) - kRoundings);
      Wholes chord = sums[from] + (lane_numbers<int64_t>() - from) * slope;
      for (int64_t first = 0; first < length; first += kWord) {
        const int64_t size = std::min(kWord, length - first);
        uint64_t above = outside[first / kWord];
        for (int64_t i = 0; i < size; i += kWide, chord += kWide * slope) {
          above |= uint64_t{where_greater(load(sums + first + i), chord)} << i;
        }
        found.add_chosen(row * length + first, sums + first, size, falls[first / kWord] & above);
      }
    }
    found.end_at(rows * length, walk.total[0]);
    return found;
  }

  Points gather_long_row(const float* ordered, const Targets targets, Points found) const {
    const int64_t length = length_;
    alignas(64) double places[2][kRun + kSpare];
    alignas(64) int64_t sums[2][kRun + kSpare], sums_before[kPiece];
    Walk walk{targets};
    for (int64_t begin = 0; begin < length; begin += kRun) {
      const int64_t end = std::min(begin + kRun, length);
      Points run = length > kRun ? Points{places[0], sums[0]} : found;
      for (int64_t first = begin; first < end; first += kPiece) {
        if (const Piece piece = pieces_[first / kPiece]; piece.is_buried) {
          walk.total += piece.total, walk.position += double(kPiece);
          walk.previous = splat(double(INFINITY));
        } else {
          const int64_t size = std::min(kPiece, end - first);
          const uint64_t falls = walk.over(ordered + first, size, ordered[0], 0, sums_before);
          run.add_chosen(first, sums_before, size, falls);
        }
      }
      run.end_at(end, walk.total[0]);
      if (length <= kRun) return run;
      if (!run.count) continue;
      Points other{places[1], sums[1]};
      thin_out(run, other);
      found = sweep(run, found);
    }
    found.end_at(length, walk.total[0]);
    return found;
  }

  // Of the same part of each row. `of_blocks` begins with the mean of that part's first block.
  void write_results(const float* ordered, int64_t rows, int64_t first, int64_t last,
                     const double* of_blocks, const Results given) const {
    float* output = given.output;
    const int32_t* plan = given.plan;
    const int64_t length = length_;
    alignas(64) float results[kRun];
    Spreader means(of_blocks);
    for (int64_t row = 0; row < rows; ++row, ordered += length, output += length, plan += length) {
      const double origin = ordered[0];
      Doubles position = lane_numbers<double>() + double(first);
      for (int64_t begin = first; begin < last; begin += kRun) {
        const int64_t end = std::min(begin + kRun, last);
        in_vectors(begin, end, [&](int64_t at, int count) {
          const Doubles values = load_as_doubles(ordered + at, count);
          const Doubles target = given.targets.of(values, origin, position, row) - kRounder;
          const Doubles shift = (target - means.along(starts_among(plan + at, count))) * given.unit;
          store_as(results + at - begin,
                   kRank ? double(length) - position + shift : given.sign * (values - shift));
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

  // Treats the whole row as a member of one block, which takes no scatter.
  void write_largest_block(const float* __restrict input, double origin, double mean,
                           const Results given) const {
    const int32_t length = length_;
    const double sign = given.sign, scale = given.targets.scale, shift = mean * given.unit;
    const double step = 1 / strength_;
    float* __restrict output = given.output;
    for (int32_t i = 0; i < length; ++i) {
      output[i] = kRank ? (sign * input[i] - origin) * scale + (length - shift)
                        : sign * (origin + shift + i * step);
    }
  }

  int64_t length_, room_;
  double strength_;
  std::unique_ptr<double[]> places_;
  std::unique_ptr<int64_t[]> sums_;
  std::unique_ptr<Piece[]> pieces_;
};

}  // namespace gradmark::sorting
