// Python's view of the kernel. It takes DLPack arrays, not torch types, so one binary serves
// every torch release. Callers' mistakes are explained in Python; the checks here only make sure
// that no array which arrives can lead outside its memory.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <initializer_list>

#include "attention.h"
#include "schedule.h"

namespace hotshoe {
namespace {

namespace nb = nanobind;
using Array = nb::ndarray<nb::ro, nb::device::cpu>;
using Optional = std::optional<Array>;

void expect(bool holds, const char* name, const char* what) {
  if (holds) return;
  const nb::object type = nb::module_::import_("hotshoe.core.errors").attr("InputError");
  PyErr_Format(type.ptr(), "%s %s", name, what);
  throw nb::python_error();
}

Dtype dtype_of(const Array& array, const char* name) {
  const nb::dlpack::dtype dtype = array.dtype();
  const auto is = [&](nb::dlpack::dtype_code code, int bits) {
    return dtype.code == std::uint8_t(code) && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return Dtype::kBFloat16;
  if (is(nb::dlpack::dtype_code::Float, 16)) return Dtype::kFloat16;
  if (is(nb::dlpack::dtype_code::Float, 32)) return Dtype::kFloat32;
  if (is(nb::dlpack::dtype_code::Float, 64)) return Dtype::kFloat64;
  expect(is(nb::dlpack::dtype_code::Bool, 8), name, "must be float or bool");
  return Dtype::kBool;
}

char* data_of(const Array& array, const char* name) {
  expect(array.data() || array.size() == 0, name, "has no memory behind it");
  return static_cast<char*>(const_cast<void*>(array.data()));
}

Index stride_of(const Array& array, size_t axis) {
  return array.shape(axis) == 1 ? 0 : array.stride(axis) * Index(array.itemsize());
}

// One call. A pack has no batch axis, and counts as a batch of one. With `seqlens_k`, q is a pack
// and k and v are a paged cache.
class Call {
 public:
  Call(const Array& q, const Array& k, const Array& v, const Optional& cu_seqlens_q,
       const Optional& cu_seqlens_k, const Optional& key_mask, const Optional& mask,
       const Optional& sinks, const Optional& alibi_slopes, const Optional& block_table,
       const Optional& seqlens_k, double scale, Index left, Index right, double softcap,
       double dropout_p, std::uint64_t seed)
      : owned_{q, k, v, key_mask, mask},
        packed_(cu_seqlens_q.has_value()),
        paged_(seqlens_k.has_value()) {
    const size_t q_axes = packed_ ? 3 : 4, v_axes = paged_ ? 4 : q_axes;
    expect(q.ndim() == q_axes && v.ndim() == v_axes, "q or v",
           "has the wrong number of dimensions");
    batch_ = packed_ ? 1 : q.shape(0);
    queries_ = q.shape(q_axes - 3), keys_ = v.shape(v_axes - 3), heads_ = q.shape(q_axes - 2);
    pages_in_cache_ = paged_ ? v.shape(0) : 0;
    const Index kv_heads = v.shape(v_axes - 2);
    const Index head_dim = q.shape(q_axes - 1), value_dim = v.shape(v_axes - 1);
    expect(queries_ <= kMaxLength && keys_ <= kMaxLength && heads_ <= kMaxLength, "q or k",
           "has more than 2**31 - 1 tokens or heads");
    expect(kv_heads > 0 && heads_ > 0 && heads_ % kv_heads == 0, "q", "has the wrong head count");
    expect(lesser(head_dim, value_dim) > 0 && greater(head_dim, value_dim) <= kMaxHeadDim, "q or v",
           "has a head size outside 1 to 1024");

    problem.dtype = dtype_of(q, "q");
    expect(problem.dtype <= Dtype::kFloat32, "q", "must be bfloat16, float16 or float32");
    problem.kv_heads = int(kv_heads), problem.group = int(heads_ / kv_heads);
    problem.head_dim = int(head_dim), problem.value_dim = int(value_dim);
    problem.q = query_rows(q, "q", head_dim);
    problem.k = key_rows(k, "k", head_dim, problem.dtype);
    problem.v = key_rows(v, "v", value_dim, problem.dtype);
    problem.scale = float(scale);
    problem.softcap = softcap > 0 ? float(std::max(softcap, 1e-30)) : 0;
    problem.left = left < 0 ? kUnlimited : lesser(left, kUnlimited);
    problem.right = right < 0 ? kUnlimited : lesser(right, kUnlimited);
    if (key_mask) read_key_mask(*key_mask);
    if (mask) problem.mask = broadcast_scores(*mask, "mask");
    if (sinks) read_sinks(*sinks);
    expect(dropout_p >= 0 && dropout_p < 1, "dropout_p", "must lie in [0, 1)");
    problem.dropout_p = dropout_p, problem.seed = seed;
    expect(int(packed_) == int(cu_seqlens_k.has_value()) + int(paged_), "cu_seqlens_q",
           "must come with either cu_seqlens_k or seqlens_k");
    if (paged_) {
      read_pages(*cu_seqlens_q, block_table, *seqlens_k);
    } else if (packed_) {
      read_offsets(*cu_seqlens_q, *cu_seqlens_k);
    } else if (queries_ > 0) {
      for (Index n = 0; n < batch_; ++n) sequences.push_back({n, 0, 0, queries_, keys_, n});
    }
    if (alibi_slopes) read_alibi_slopes(*alibi_slopes);
  }

  View query_rows(const Array& array, const char* name, Index size) const {
    return rows(array, name, batch_axis(), {queries_, heads_, size}, problem.dtype);
  }

  View key_rows(const Array& array, const char* name, Index size, Dtype dtype) const {
    const std::optional<Index> batch = paged_ ? pages_in_cache_ : batch_axis();
    return rows(array, name, batch, {keys_, problem.kv_heads, size}, dtype);
  }

  Mask broadcast_scores(const Array& array, const char* name) const {
    return broadcast(array, name, queries_, keys_);
  }

  Mask broadcast(const Array& array, const char* name, Index rows, Index columns) const {
    expect(!packed_ && array.ndim() == 4, name, "must have four dimensions, in a dense call");
    const Index full[] = {batch_, heads_, rows, columns};
    for (size_t axis = 0; axis < 4; ++axis) {
      expect(array.shape(axis) == 1 || Index(array.shape(axis)) == full[axis], name,
             "does not broadcast");
    }
    return {data_of(array, name), dtype_of(array, name), stride_of(array, 0),
            stride_of(array, 1),  stride_of(array, 2),   stride_of(array, 3)};
  }

  void set_blocks(const Array& visible, Index query_block, Index key_block) {
    expect(query_block > 0 && key_block > 0, "a block", "must have a size of at least 1");
    problem.query_block = lesser(query_block, kMaxLength);
    problem.key_block = lesser(key_block, kMaxLength);
    problem.blocks = broadcast(visible, "block_mask", divide_up(queries_, problem.query_block),
                               divide_up(keys_, problem.key_block));
    expect(problem.blocks.dtype == Dtype::kBool, "block_mask", "must be bool");
    expect(problem.blocks.head == 0 || problem.group == 1, "block_mask",
           "must be shared by the heads of a group");
    owned_[5] = visible;
  }

  void allow_rounding() { problem.may_round = true; }

  bool is_paged() const { return paged_; }

  // One float for each head and query, like LSE.
  View row_scalars(const Array& array, const char* name) const {
    const size_t axis = check(array, name, batch_axis(), {heads_, queries_}, Dtype::kFloat32);
    return {data_of(array, name), packed_ ? 0 : stride_of(array, 0), stride_of(array, axis + 1),
            stride_of(array, axis)};
  }

  void write_to(const Array& out, const Optional& lse) {
    problem.out = query_rows(out, "out", problem.value_dim);
    if (lse) problem.lse = row_scalars(*lse, "lse");
  }

  Problem problem{};
  std::vector<Sequence> sequences;

 private:
  using Shape = std::initializer_list<Index>;

  std::optional<Index> batch_axis() const {
    return packed_ ? std::nullopt : std::optional<Index>(batch_);
  }

  // Returns the first axis after the batch.
  static size_t check(const Array& array, const char* name, std::optional<Index> batch, Shape shape,
                      Dtype dtype) {
    const size_t first = batch ? 1 : 0;
    expect(array.ndim() == first + shape.size() && (!batch || Index(array.shape(0)) == *batch) &&
               std::equal(shape.begin(), shape.end(), array.shape_ptr() + first),
           name, "has the wrong shape");
    expect(dtype_of(array, name) == dtype, name, "has the wrong dtype");
    return first;
  }

  // `shape` is tokens, heads and head size.
  static View rows(const Array& array, const char* name, std::optional<Index> batch, Shape shape,
                   Dtype dtype) {
    const size_t axis = check(array, name, batch, shape, dtype);
    expect(array.shape(axis + 2) == 1 || array.size() == 0 || array.stride(axis + 2) == 1, name,
           "must be contiguous within a head");
    return {data_of(array, name), batch ? stride_of(array, 0) : 0, stride_of(array, axis),
            stride_of(array, axis + 1)};
  }

  void read_key_mask(const Array& array) {
    expect(!packed_, "key_mask", "belongs to dense calls");
    check(array, "key_mask", batch_, {keys_}, Dtype::kBool);
    problem.key_mask = {data_of(array, "key_mask"), Dtype::kBool, stride_of(array, 0), 0, 0,
                        stride_of(array, 1)};
  }

  void read_alibi_slopes(const Array& array) {
    if (sequences.empty()) return;
    const Index count = array.ndim() == 2 && array.shape(0) == 1 ? 1 : Index(sequences.size());
    check(array, "alibi_slopes", count, {heads_}, Dtype::kFloat32);
    const float* data = reinterpret_cast<const float*>(data_of(array, "alibi_slopes"));
    for (Index n = 0; n < count * heads_; ++n) {
      alibi_slopes_.push_back(data[n / heads_ * array.stride(0) + n % heads_ * array.stride(1)]);
    }
    problem.alibi_slopes = alibi_slopes_.data(), problem.alibi_step = count == 1 ? 0 : heads_;
  }

  void read_sinks(const Array& array) {
    expect(array.ndim() == 1 && Index(array.shape(0)) == heads_ &&
               dtype_of(array, "sinks") == Dtype::kFloat32,
           "sinks", "must hold one float32 for each head");
    const float* data = reinterpret_cast<const float*>(data_of(array, "sinks"));
    for (Index head = 0; head < heads_; ++head) sinks_.push_back(data[head * array.stride(0)]);
    problem.sinks = sinks_.data();
  }

  static const std::int32_t* integers(const Array& array, const char* name, size_t axes) {
    expect(array.ndim() == axes && array.dtype() == nb::dtype<std::int32_t>(), name,
           "must be int32, with the right number of dimensions");
    return reinterpret_cast<const std::int32_t*>(data_of(array, name));
  }

  // A copy, since another thread may overwrite the original while the kernel runs.
  static std::vector<Index> offsets(const Array& array, const char* name, Index tokens) {
    const std::int32_t* data = integers(array, name, 1);
    expect(array.size() > 0, name, "is empty");
    std::vector<Index> copy(array.size());
    for (size_t n = 0; n < copy.size(); ++n) copy[n] = data[Index(n) * array.stride(0)];
    expect(copy.front() == 0 && copy.back() == tokens && std::is_sorted(copy.begin(), copy.end()),
           name, "must rise from 0 to the number of tokens");
    return copy;
  }

  void read_offsets(const Array& cu_seqlens_q, const Array& cu_seqlens_k) {
    const std::vector<Index> q = offsets(cu_seqlens_q, "cu_seqlens_q", queries_);
    const std::vector<Index> k = offsets(cu_seqlens_k, "cu_seqlens_k", keys_);
    expect(q.size() == k.size(), "cu_seqlens_k", "must be as long as cu_seqlens_q");
    for (size_t n = 0; n + 1 < q.size(); ++n) {
      sequences.push_back({0, q[n], k[n], q[n + 1] - q[n], k[n + 1] - k[n], Index(n)});
    }
  }

  // This copies the used entries of the table too. With no table, page n is sequence n's.
  void read_pages(const Array& cu_seqlens_q, const Optional& table, const Array& seqlens_k) {
    const std::vector<Index> q = offsets(cu_seqlens_q, "cu_seqlens_q", queries_);
    const std::int32_t* lengths = integers(seqlens_k, "seqlens_k", 1);
    const std::int32_t* entries = table ? integers(*table, "block_table", 2) : nullptr;
    const Index count = q.size() - 1, room = table ? table->shape(1) : 1,
                page_size = greater(keys_, 1);
    expect(Index(seqlens_k.size()) == count && (!table || Index(table->shape(0)) == count),
           "seqlens_k or block_table", "has the wrong number of sequences");
    pages_.resize(count);
    for (Index n = 0; n < count; ++n) {
      const Index keys = lengths[n * seqlens_k.stride(0)];
      expect(keys >= 0 && keys <= room * keys_, "seqlens_k", "has a length out of range");
      for (Index used = 0; used < divide_up(keys, page_size); ++used) {
        const Index page = table ? entries[n * table->stride(0) + used * table->stride(1)] : n;
        expect(page >= 0 && page < pages_in_cache_, "block_table", "has a page out of range");
        pages_[n].push_back(page);
      }
      sequences.push_back(
          {0, q[n], 0, q[n + 1] - q[n], keys, n, pages_[n].data(), std::uint32_t(page_size)});
    }
  }

  Optional owned_[6];  // `problem` points into these
  bool packed_, paged_;
  Index batch_, queries_, keys_, heads_, pages_in_cache_;  // `keys_` is a page's, in a cache
  std::vector<float> sinks_, alibi_slopes_;
  std::vector<std::vector<Index>> pages_;
};

void raise_pending_signal() {
  nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

struct Kernel {
  const Kernels* kernels = nullptr;

  explicit Kernel(const std::string& name) {
    for (const InstructionSet& set : instruction_sets()) {
      if (name == set.name) kernels = set.kernels;
    }
    expect(kernels, name.c_str(), "is no instruction set of this processor");
  }

  void forward(Call& call, const Array& out, const Optional& lse, int threads) const {
    call.write_to(out, lse);
    run(call.problem, call.sequences, out.nbytes(), threads);
  }

  void run(const Problem& problem, const std::vector<Sequence>& sequences, size_t out_bytes,
           int threads) const {
    prefer_huge_pages(problem.out.data, out_bytes);
    nb::gil_scoped_release released;
    hotshoe::forward(*kernels, problem, sequences, std::max(threads, 1), raise_pending_signal);
  }

  void backward(Call& call, const Array& out, const Array& lse, const Array& d_out,
                const Array& delta, const Array& dq, const Array& dk, const Array& dv,
                const Optional& d_mask, bool has_all_keys, int threads) const {
    expect(!call.is_paged(), "a paged call", "has no backward pass");
    Problem& problem = call.problem;
    problem.has_all_keys = has_all_keys;
    problem.out = call.query_rows(out, "out", problem.value_dim);
    problem.d_out = call.query_rows(d_out, "d_out", problem.value_dim);
    problem.lse = call.row_scalars(lse, "lse");
    problem.delta = call.row_scalars(delta, "delta");
    problem.dq = call.query_rows(dq, "dq", problem.head_dim);
    problem.dk = call.key_rows(dk, "dk", problem.head_dim, Dtype::kFloat32);
    problem.dv = call.key_rows(dv, "dv", problem.value_dim, Dtype::kFloat32);
    if (d_mask) problem.d_mask = call.broadcast_scores(*d_mask, "d_mask");
    expect(!d_mask || problem.d_mask.dtype == Dtype::kFloat32, "d_mask", "must be float32");
    prefer_huge_pages(problem.dq.data, dq.nbytes());
    nb::gil_scoped_release released;
    hotshoe::backward(*kernels, problem, call.sequences, std::max(threads, 1),
                      raise_pending_signal);
  }

  bool rounds(Index rows, Index keys, Index value_dim, double scale) const {
    return repays_rounding(*kernels, rows, keys, value_dim, float(scale));
  }

  double multiply_add(bool bfloat16, Index rounds, int threads) const {
    const Dtype dtype = bfloat16 ? Dtype::kBFloat16 : Dtype::kFloat32;
    return hotshoe::multiply_add(*kernels, dtype, rounds, std::max(threads, 1));
  }

  void read(const nb::ndarray<nb::ro, nb::device::cpu, nb::c_contig>& array, int threads) const {
    const char* data = static_cast<const char*>(array.data());
    hotshoe::read(*kernels, data, array.nbytes(), std::max(threads, 1));
  }
};

// A forward call's shapes, strides and options, for later calls that differ only in their
// addresses. Importing arrays takes longer than a small call does. It keeps none, and cannot check
// addresses.
class Repeat {
 public:
  using Address = std::uintptr_t;

  Repeat(const Kernel& kernel, Call& call, const Array& out, const Optional& lse)
      : kernel_(kernel), sequences_(call.sequences), out_bytes_(out.nbytes()) {
    const Problem& given = call.problem;
    expect(!given.sinks && !given.alibi_slopes && given.dropout_p == 0 && !call.is_paged() &&
               !given.blocks.data,
           "a repeat", "takes no sinks, slopes, dropout, pages or blocks");
    call.write_to(out, lse);
    problem_ = call.problem;
  }

  void run(Address q, Address k, Address v, Address key_mask, Address mask, Address out,
           Address lse, int threads) const {
    const auto at = [](Address address) { return reinterpret_cast<char*>(address); };
    Problem problem = problem_;
    problem.q.data = at(q), problem.k.data = at(k), problem.v.data = at(v);
    problem.key_mask.data = at(key_mask), problem.mask.data = at(mask);
    problem.out.data = at(out), problem.lse.data = at(lse);
    kernel_.run(problem, sequences_, out_bytes_, threads);
  }

 private:
  Kernel kernel_;
  Problem problem_;
  std::vector<Sequence> sequences_;
  size_t out_bytes_;
};

}  // namespace
}  // namespace hotshoe

NB_MODULE(_cpu, module) {
  using namespace hotshoe;
  using namespace nb::literals;
  nb::set_leak_warnings(false);  // torch's op registry holds kernels until the process ends

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def("prefer_huge_pages",
             [](const nb::ndarray<nb::ro, nb::device::cpu, nb::c_contig>& array) {
               prefer_huge_pages(const_cast<void*>(array.data()), array.nbytes());
             });
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Array&, const Array&, const Array&, const Optional&, const Optional&,
                    const Optional&, const Optional&, const Optional&, const Optional&,
                    const Optional&, const Optional&, double, Index, Index, double, double,
                    std::uint64_t>(),
           "q"_a, "k"_a, "v"_a, "cu_seqlens_q"_a.none(), "cu_seqlens_k"_a.none(),
           "key_mask"_a.none(), "mask"_a.none(), "sinks"_a.none(), "alibi_slopes"_a.none(),
           "block_table"_a.none(), "seqlens_k"_a.none(), "scale"_a, "left"_a, "right"_a,
           "softcap"_a, "dropout_p"_a, "seed"_a)
      .def("set_blocks", &Call::set_blocks, "visible"_a, "query_block"_a, "key_block"_a)
      .def("allow_rounding", &Call::allow_rounding);
  nb::class_<Kernel>(module, "Kernel")
      .def(nb::init<const std::string&>())
      .def("forward", &Kernel::forward, "call"_a, "out"_a, "lse"_a.none(), "threads"_a)
      .def("backward", &Kernel::backward, "call"_a, "out"_a, "lse"_a, "d_out"_a, "delta"_a, "dq"_a,
           "dk"_a, "dv"_a, "d_mask"_a.none(), "has_all_keys"_a, "threads"_a)
      .def("rounds", &Kernel::rounds, "rows"_a, "keys"_a, "value_dim"_a, "scale"_a)
      .def("multiply_add", &Kernel::multiply_add)
      .def("read", &Kernel::read);
  nb::class_<Repeat>(module, "Repeat")
      .def(nb::init<const Kernel&, Call&, const Array&, const Optional&>(), "kernel"_a, "call"_a,
           "out"_a, "lse"_a.none())
      .def("run", &Repeat::run);
}
