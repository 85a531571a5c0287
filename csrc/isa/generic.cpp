// Any processor: whatever the compiler makes of four-lane vectors.
#define HOTSHOE_LANES 4
#include "../kernel/portable.h"

namespace hotshoe {
namespace {

struct Isa : Portable {};

}  // namespace
}  // namespace hotshoe

#include "../kernel/kernels.h"

namespace hotshoe {
extern const Kernels generic = kKernels;
}
