// Runs the kernel without Python: for other processors, other compilers and sanitizers.
// It prints its instruction sets, then serves calls from stdin. test_native.py is the other end.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "attention.h"

namespace hotshoe {
extern const Kernels wide;
}

using namespace hotshoe;

namespace {

template <class T>
T receive() {
  T value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

// Each has an allocation of its exact size, so that AddressSanitizer sees any overrun.
struct Array {
  Array() : dtype(Dtype(receive<Index>())) {
    for (Index& stride : strides) stride = receive<Index>();
    bytes.resize(receive<Index>());
    if (data() && std::fread(data(), bytes.size(), 1, stdin) != 1) std::exit(1);
  }

  char* data() { return bytes.empty() ? nullptr : bytes.data(); }
  View rows() { return {data(), strides[0], strides[1], strides[2]}; }
  View scalars() { return {data(), strides[0], strides[2], strides[1]}; }
  Mask mask() { return {data(), dtype, strides[0], strides[1], strides[2], strides[3]}; }

  Dtype dtype;
  Index strides[4];
  std::vector<char> bytes;
};

void serve(const std::vector<InstructionSet>& sets) {
  const Kernels& kernels = *sets.at(receive<Index>()).kernels;
  const bool is_backward = receive<Index>();
  const int threads = int(receive<Index>());
  Problem problem{};
  for (int* size : {&problem.kv_heads, &problem.group, &problem.head_dim, &problem.value_dim}) {
    *size = int(receive<Index>());
  }
  for (Index* side : {&problem.left, &problem.right}) {
    if ((*side = receive<Index>()) < 0) *side = kUnlimited;
  }
  problem.has_all_keys = receive<Index>(), problem.may_round = receive<Index>();
  problem.query_block = receive<Index>(), problem.key_block = receive<Index>();
  std::vector<Sequence> sequences(receive<Index>());
  std::vector<std::vector<Index>> pages;
  for (Sequence& it : sequences) {
    for (Index* field :
         {&it.batch, &it.first_query, &it.first_key, &it.queries, &it.keys, &it.number}) {
      *field = receive<Index>();
    }
    it.page_size = std::uint32_t(receive<Index>());
    for (Index& page : pages.emplace_back(receive<Index>())) page = receive<Index>();
    it.pages = pages.back().data();
  }
  problem.seed = receive<Index>(), problem.dropout_p = receive<double>();
  problem.scale = receive<float>(), problem.softcap = receive<float>();

  Array q, k, v, key_mask, mask, sinks, slopes, blocks, out, lse, d_out, delta, dq, dk, dv, d_mask;
  problem.dtype = q.dtype;
  problem.q = q.rows(), problem.k = k.rows(), problem.v = v.rows();
  problem.key_mask = key_mask.mask(), problem.mask = mask.mask(), problem.blocks = blocks.mask();
  problem.sinks = reinterpret_cast<const float*>(sinks.data());
  problem.alibi_slopes = reinterpret_cast<const float*>(slopes.data());
  problem.alibi_step = slopes.strides[0] / sizeof(float), problem.d_mask = d_mask.mask();
  problem.out = out.rows(), problem.lse = lse.scalars();
  problem.d_out = d_out.rows(), problem.delta = delta.scalars();
  problem.dq = dq.rows(), problem.dk = dk.rows(), problem.dv = dv.rows();
  (is_backward ? backward : forward)(kernels, problem, sequences, threads, nullptr);

  for (Array* array : {&out, &lse, &d_out, &delta, &dq, &dk, &dv, &d_mask}) {
    if (array->data()) std::fwrite(array->data(), array->bytes.size(), 1, stdout);
  }
}

}  // namespace

int main() {
  std::vector<InstructionSet> sets = instruction_sets();
#ifdef HOTSHOE_WIDE
  sets.push_back({"wide", &wide});
#endif
  for (const InstructionSet& set : sets) std::printf("%s ", set.name);
  std::printf("\n");
  while (std::fflush(stdout) == 0) serve(sets);
}
