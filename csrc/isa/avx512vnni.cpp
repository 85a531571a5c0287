// AVX-512 with VNNI and without BF16. It adds the 8-bit forward pass to the kernels of avx512.cpp.
#include "avx512.h"

namespace hotshoe {
namespace {

using Isa = Avx512;

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
Kernels with_vnni(Kernels kernels) {
  kernels.forward = run_forward, kernels.round_steps = kRoundSteps;
  return kernels;
}
}  // namespace hotshoe
