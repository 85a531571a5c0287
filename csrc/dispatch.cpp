// Which instruction sets this processor runs.
#include "attention.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace hotshoe {

extern const Kernels avx512bf16, avx512, avx2, neonbf16, neon, generic;
Kernels with_vnni(Kernels kernels);

namespace {

#if defined(__x86_64__)
bool has_avx2() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
}
#elif defined(__aarch64__) && defined(__linux__)
bool has_neon_bfloat16() {
  constexpr unsigned long kHwcap2Bf16 = 1 << 14;
  return getauxval(AT_HWCAP2) & kHwcap2Bf16;
}
#endif

}  // namespace

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  if (has_avx512() && __builtin_cpu_supports("avx512vnni")) {
    static const Kernels avx512vnni = with_vnni(avx512);
    if (__builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512bf16", &avx512bf16});
    sets.push_back({"avx512", &avx512vnni});
  } else if (has_avx512()) {
    sets.push_back({"avx512", &avx512});
  }
  if (has_avx2()) sets.push_back({"avx2", &avx2});
#elif defined(__aarch64__)
#if defined(__linux__)
  if (has_neon_bfloat16()) sets.push_back({"neonbf16", &neonbf16});
#endif
  sets.push_back({"neon", &neon});
#endif
  sets.push_back({"generic", &generic});
  return sets;
}

}  // namespace hotshoe
