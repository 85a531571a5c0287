// The lanes, tiles and bfloat16 pairs of `avx512bf16` in portable code, so that their paths through
// the kernel are tested on any processor, also without Bochs.
#define HOTSHOE_LANES 16
#include "kernel/portable.h"

namespace hotshoe {
namespace {

struct Isa : Portable {
  static constexpr int kTileVectors = 4;
  static constexpr int kSums = 24;
  static constexpr bool kPairsBFloat16 = true;

  static HOTSHOE_INLINE Floats dot_pairs(Floats sum, Floats a, Floats b) {
    sum += Floats(Bits(a) & 0xFFFF0000) * Floats(Bits(b) & 0xFFFF0000);
    return sum + Floats(Bits(a) << 16) * Floats(Bits(b) << 16);
  }

  static HOTSHOE_INLINE Floats pack_pairs(Floats low, Floats high) {
    return Floats(extend(to_bfloat16(low)) | extend(to_bfloat16(high)) << 16);
  }
};

}  // namespace
}  // namespace hotshoe

#include "kernel/kernels.h"

namespace hotshoe {
extern const Kernels wide = kKernels;
}
