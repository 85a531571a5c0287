// The vector types, and every operation that an instruction set may replace, written with the
// compiler's vector extensions. A file in isa/ defines HOTSHOE_LANES, includes this, derives `Isa`
// from `Portable`, and then includes kernels.h. See Note [Linkage].
#pragma once

#include <cstdint>
#include <cstring>

#include "../problem.h"

#define HOTSHOE_INLINED __attribute__((always_inline))  // for lambdas
#define HOTSHOE_INLINE inline HOTSHOE_INLINED
#define HOTSHOE_UNROLL _Pragma("GCC unroll 32")

namespace hotshoe {
namespace {

constexpr int kLanes = HOTSHOE_LANES;
constexpr float kInfinity = __builtin_inff();

using Floats = float __attribute__((vector_size(4 * kLanes), may_alias));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes), may_alias));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes), may_alias));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

HOTSHOE_INLINE Floats splat(float x) { return x - Floats{}; }

struct Portable {
  // The sums that a product holds in registers are kSums / kTileVectors by kTileVectors.
  static constexpr int kTileVectors = 2;
  static constexpr int kSums = 12;

  // An instruction set that multiplies pairs of bfloat16 sets this, and defines `dot_pairs`
  // and `pack_pairs`.
  static constexpr bool kPairsBFloat16 = false;
  static Floats dot_pairs(Floats sum, Floats a, Floats b);
  static Floats pack_pairs(Floats low, Floats high);

  // An instruction set that multiplies bytes sets this to the largest unsigned one that it takes,
  // and defines the next four.
  static constexpr int kLargestByte = 0;
  static constexpr int kByteSums = 8;
  static Floats dot_bytes(Floats sum, Floats unsigned_bytes, Floats signed_bytes);  // all are words
  static Floats pack_bytes(Floats a, Floats b, Floats c, Floats d);  // rounded to 0 to 255
  static Ints to_integers(Floats x);                                 // the nearest
  static Bytes to_bytes(Ints x);                                     // the lowest of each

  // Copies bits: a word may be a pair of bfloat16, which arithmetic could flush or quieten.
  static HOTSHOE_INLINE Floats broadcast(const float* word) {
    std::uint32_t bits;
    std::memcpy(&bits, word, sizeof bits);
    return Floats(Bits{} + bits);
  }

  // Gives NaN if `b` is NaN.
  static HOTSHOE_INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }

  // Whether a comparison holds in any lane.
  static HOTSHOE_INLINE bool any(Ints holds) {
    std::int32_t all = 0;
    HOTSHOE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) all |= holds[lane];
    return all;
  }

  // The first `bytes` of a vector; the rest is zero.
  template <class Vector>
  static HOTSHOE_INLINE Vector load_part(const void* from, int bytes) {
    Vector vector{};
    std::memcpy(&vector, from, bytes);
    return vector;
  }

  template <class Vector>
  static HOTSHOE_INLINE void store_part(void* to, Vector vector, int bytes) {
    std::memcpy(to, &vector, bytes);
  }

  static HOTSHOE_INLINE Bits extend(Shorts x) { return __builtin_convertvector(x, Bits); }
  static HOTSHOE_INLINE Bits extend(Bytes x) { return __builtin_convertvector(x, Bits); }

  static HOTSHOE_INLINE Shorts to_bfloat16(Floats x) {
    const Bits bits = Bits(x);
    const Bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(x == x ? rounded : Bits{} + 0x7FC0, Shorts);
  }

  // Neither conversion of float16 passes through a denormal float32, which would be flushed.
  static HOTSHOE_INLINE Floats from_float16(Shorts x) {
    const Bits bits = extend(x), magnitude = bits & 0x7FFF;
    const Bits normal = (magnitude << 13) + (112 << 23);
    const Bits small = Bits(__builtin_convertvector(Ints(magnitude), Floats) * 0x1p-24f);
    const Bits wide = magnitude < 0x400 ? small : magnitude < 0x7C00 ? normal : normal | 0x7F800000;
    return Floats(wide | (bits & 0x8000) << 16);
  }

  static HOTSHOE_INLINE Shorts to_float16(Floats x) {
    const Bits bits = Bits(x), magnitude = bits & 0x7FFFFFFF;
    const Bits normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    const Bits small = Bits(Floats(magnitude) + 0.5f) - Bits(splat(0.5f));
    const Bits huge = x == x ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
    const Bits narrow = magnitude < 0x38800000 ? small : magnitude < 0x47800000 ? normal : huge;
    return __builtin_convertvector(narrow | (bits >> 16 & 0x8000), Shorts);
  }

  // 2**x, where `power` gives 2**f for f in [0, 1]. It maps -inf to exactly 0, keeps NaN, and
  // may stop growing at 2**127.
  template <class Power>
  static HOTSHOE_INLINE Floats exp2(Floats x, Power power) {
    constexpr float kRounder = 0x1.8p23f + 128;  // leaves an integer, plus 128, in the low bits
    x = max(splat(-126.75f), x > 127 ? splat(127) : x);
    const Floats shifted = (x - 0.5f) + kRounder;
    const Floats whole_power = Floats((Bits(shifted) - 1) << 23);
    return power(x - (shifted - kRounder)) * whole_power;
  }
};

}  // namespace
}  // namespace hotshoe
