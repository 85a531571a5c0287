#include "neon.h"

namespace hotshoe {
namespace {

using Isa = Neon;

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels neon = kKernels;
}
