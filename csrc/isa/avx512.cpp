#include "avx512.h"

namespace hotshoe {
namespace {

using Isa = Avx512;

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels avx512 = kKernels;
}
