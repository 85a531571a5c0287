// A tile's visit to a step of keys, with both products in 8 bits. See Note [Bytes].
#pragma once

#include "bytes.h"
#include "tiles.h"

namespace hotshoe {
namespace {

HOTSHOE_INLINE Floats as_floats(Floats sum_of_bytes) {
  return __builtin_convertvector(Ints(sum_of_bytes), Floats);
}

// Finishes the product of q and k: stores scores, and follows each row's largest.
struct ScaleDots {
  template <int Rows, int Width>
  HOTSHOE_INLINE void operator()(int first, const Floats (&dots)[Rows][Width]) const {
    Floats max[Width];
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) max[v] = maxima[v];
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(k_scales[first + r]), offset = splat(k_offsets[first + r]);
      const Floats term = splat(terms[first + r]);
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        const Floats dot = as_floats(dots[r][v]) * scale + offset;
        const Floats score = dot * q_scales[v] + term;
        at(scores + (first + r) * kTileRows + v * kLanes) = score;
        max[v] = Isa::max(max[v], score);
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) maxima[v] = max[v];
  }

  float* scores;
  const float *k_scales, *k_offsets, *terms;  // [slot]
  const Floats* q_scales;
  Floats* maxima;
};

// Finishes the product of the weights and v.
template <bool HasSums>
struct ScaleValues {
  template <int Rows, int Width>
  HOTSHOE_INLINE void operator()(int first, const Floats (&sums)[Rows][Width]) const {
    HOTSHOE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(v_scales[first + r]);
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        Floats& total = at(values + (first + r) * kTileRows + v * kLanes);
        const Floats sum = as_floats(sums[r][v]) * scale;
        total = HasSums ? total * kept[v] + sum * units[v] : sum * units[v];
      }
    }
  }

  float* values;
  const float* v_scales;
  const Floats *kept, *units;
};

template <class T>
class ByteProducts {
  static constexpr float kLargestWeight = Isa::kLargestByte - 1;
  // For the coarsest query and key. Weights of 7 bits leave less room.
  static constexpr float kLargestScoreError = Isa::kLargestByte > 127 ? 0.08f : 0.05f;
  static constexpr float kLargestSkew = 0.03f;  // of a row's sum of weights so far

 public:
  ByteProducts(const Problem& problem, const Task& task, const Tiles& tiles, TileScores<T>& scorer,
               Arena& arena)
      : problem_(problem),
        tiles_(tiles),
        scorer_(scorer),
        words_(int(divide_up(problem.head_dim, 4))),
        to_score_error_(15 * __builtin_fabsf(problem.scale) * __builtin_sqrtf(problem.head_dim)) {
    if (!task.sequence.rounded) return;
    q_ = arena.take(tiles.buffer_size(words_));
    q_scales_ = arena.take(tiles.padded_rows);
    rows_ = arena.take(kLanes * round_up(words_, kLanes));
    spare_ = arena.take(kLanes * round_up(problem.head_dim, kLanes));
  }

  // Returns whether the tile's queries can be rounded.
  template <class RowAt>
  __attribute__((noinline)) bool round_queries(const Tile& tile, RowAt row_at) {
    const int stride = int(round_up(words_, kLanes));
    for (int first = tile.first; first < tile.first + tile.rows; first += kLanes) {
      const T* from[kLanes];
      const float* words[kLanes];
      for (int n = 0; n < kLanes; ++n) from[n] = row_at(first + n), words[n] = rows_ + n * stride;
      const RoundedRows rounded(
          rows_, stride, kLanes, problem_.head_dim, kZeroOfQ - 1, kZeroOfQ, spare_,
          [&](int row, int n, int count) HOTSHOE_INLINED { return load(from[row] + n, count); });
      if (!rounded.is_usable) return false;
      at(q_scales_ + first) = rounded.scales / float(kRotated);
      pack_into_lanes(q_ + Tiles::lane_of(first, words_), words, words_);
    }
    return true;
  }

  // Whether rounding q and k moves the tile's scores by little. Large scores and outliers fail it.
  bool is_fine_enough(const Tile& tile, const RoundedStep& step) const {
    Floats coarsest{};
    for (int v = 0; v < tile.vectors; ++v) {
      coarsest = larger(coarsest, at(q_scales_ + tile.first + v * kLanes));
    }
    return !Isa::any(coarsest * (step.coarsest() * to_score_error_) > kLargestScoreError);
  }

  // Leaves the weights as bytes in the scorer's scores, and brings the running softmax up to date.
  // `kept` gets the share of the old sums that stays, and `units` the weight of a byte of 1.
  // If many small weights round the same way, it changes nothing and returns false.
  template <int Width>
  bool weigh(const Tile& tile, const RoundedStep& step, Floats* shift, Floats* sum,
             Floats (&kept)[Width], Floats (&units)[Width], Prefetcher& prefetcher) const {
    const float to_exp2 = scorer_.scoring.to_exp2;
    Floats maxima[Width], bases[Width] = {}, sums[Width], rounded_sums[Width], raised[Width];
    if (step.has_centre()) scorer_.template dot_with<Width>(tile, step.centre, bases, prefetcher);
    find_exponents(tile, step, bases, maxima, prefetcher);
    round_weights(step, maxima, sums, rounded_sums);
    Ints is_skewed{};
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      const Floats top = maxima[v] * (1 / to_exp2) + bases[v];
      raised[v] = Isa::max(top, shift[v]);
      kept[v] = exp2((shift[v] - raised[v]) * to_exp2);
      const Floats unit = exp2((top - raised[v]) * to_exp2) * (1 / kLargestWeight);
      const Floats skew = magnitude(sums[v] - rounded_sums[v]) * unit;
      units[v] = unit * sums[v] / rounded_sums[v];  // so the step keeps its weight
      sums[v] = sum[v] * kept[v] + sums[v] * unit;
      is_skewed |= skew > sums[v] * kLargestSkew;
    }
    if (Isa::any(is_skewed)) return false;
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) shift[v] = raised[v], sum[v] = sums[v];
    return true;
  }

  template <int Width, class Finish>
  void add_values(const RoundedStep& step, Finish finish, Prefetcher& prefetcher) const {
    multiply<4, Width>({step.v, 1, step.v_stride}, problem_.value_dim, {scorer_.scores, kTileRows},
                       int(divide_up(scorer_.block.count(), 4)), finish, prefetcher);
  }

 private:
  // Each is log2 of a weight times its key's size, less `bases` in the units of a stored score.
  template <int Width>
  void find_exponents(const Tile& tile, const RoundedStep& step, Floats (&bases)[Width],
                      Floats (&maxima)[Width], Prefetcher& prefetcher) const {
    const Scoring& scoring = scorer_.scoring;
    const int count = scorer_.block.count();
    const bool is_plain = !scoring.is_adjusted;
    Floats q_scales[Width];
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) {
      q_scales[v] = at(q_scales_ + tile.first + v * kLanes) * (is_plain ? scoring.to_exp2 : 1);
      maxima[v] = splat(-kInfinity);
    }
    const ScaleDots finish{scorer_.scores, step.k_scales,
                           step.k_offsets, is_plain ? step.log_sizes : kZeros,
                           q_scales,       maxima};
    multiply<4, Width>({step.k, step.k_stride, 1}, count,
                       {q_ + Tiles::lane_of(tile.first, words_), kTileRows}, words_, finish,
                       prefetcher);
    if (is_plain) return;
    const auto each_score = [&](auto change) {
      for (int slot = 0; slot < count; ++slot) {
        HOTSHOE_UNROLL
        for (int v = 0; v < Width; ++v)
          change(at(scorer_.scores + slot * kTileRows + v * kLanes), slot, v);
      }
    };
    if (step.has_centre()) each_score([&](Floats& dot, int, int v) { dot += bases[v]; });
    scorer_.template finish<Width>(tile, {0, count}, nullptr);
    for (int v = 0; v < Width; ++v) bases[v] = Floats{}, maxima[v] = splat(-kInfinity);
    each_score([&](Floats& score, int slot, int v) {
      score = Isa::max(score, splat(-1e36f)) * kLog2e + step.log_sizes[slot];
      maxima[v] = Isa::max(maxima[v], score);
    });
  }

  template <int Width>
  __attribute__((noinline)) void round_weights(const RoundedStep& step,
                                               const Floats (&maxima)[Width], Floats (&sums)[Width],
                                               Floats (&rounded_sums)[Width]) const {
    float* const scores = scorer_.scores;
    const float *const inverse_sizes = step.inverse_sizes, *const quarters = step.quarters;
    const int count = scorer_.block.count();
    for (int place = count * kTileRows; place < round_up(count, 4) * kTileRows; place += kLanes) {
      at(scores + place) = splat(-kInfinity);
    }
    Floats max[Width], sum[Width] = {}, in_quarters[Width] = {};
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v) max[v] = maxima[v];
    for (int slot = 0; slot < count; slot += 4) {
      HOTSHOE_UNROLL
      for (int v = 0; v < Width; ++v) {
        Floats weights[4];
        HOTSHOE_UNROLL
        for (int n = 0; n < 4; ++n) {
          weights[n] = weight_of(at(scores + (slot + n) * kTileRows + v * kLanes) - max[v]);
          sum[v] += weights[n] * inverse_sizes[slot + n];
        }
        const Floats bytes = Isa::pack_bytes(weights[0], weights[1], weights[2], weights[3]);
        at(scores + slot / 4 * kTileRows + v * kLanes) = bytes;
        in_quarters[v] = Isa::dot_bytes(in_quarters[v], bytes, Isa::broadcast(quarters + slot / 4));
      }
    }
    HOTSHOE_UNROLL
    for (int v = 0; v < Width; ++v)
      sums[v] = sum[v], rounded_sums[v] = as_floats(in_quarters[v]) / 4;
  }

  // kLargestWeight * 2**x, within 2e-3.
  static HOTSHOE_INLINE Floats weight_of(Floats x) {
    return Isa::exp2(x, [](Floats f) {
      return kLargestWeight + f * (0.66576f * kLargestWeight + f * (0.33014f * kLargestWeight));
    });
  }

  const Problem& problem_;
  const Tiles& tiles_;
  TileScores<T>& scorer_;
  const int words_;
  const float to_score_error_;  // from q's scale times k's, for bytes of a usual size
  float* q_ = nullptr;          // [tile][word][row]
  float* q_scales_ = nullptr;   // [row]
  float* rows_ = nullptr;       // [row of a vector][word]
  float* spare_ = nullptr;
};

}  // namespace
}  // namespace hotshoe
