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

// One call. A pack has no batch axis, and counts as a batch of one.
class Call {
 public:
  Call(const Array& q, const Array& k, const Array& v, const Optional& cu_seqlens_q,
       const Optional& cu_seqlens_k, const Optional& key_mask, const Optional& mask,
       const Optional& sinks, double scale, Index left, Index right, double softcap)
      : owned_{q, k, v, key_mask, mask}, packed_(cu_seqlens_q.has_value()) {
    const size_t axes = packed_ ? 3 : 4;
    expect(q.ndim() == axes && v.ndim() == axes, "q or v", "has the wrong number of dimensions");
    batch_ = packed_ ? 1 : q.shape(0);
    queries_ = q.shape(axes - 3), keys_ = v.shape(axes - 3), heads_ = q.shape(axes - 2);
    const Index kv_heads = v.shape(axes - 2);
    const Index head_dim = q.shape(axes - 1), value_dim = v.shape(axes - 1);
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
    if (mask) read_mask(*mask);
    if (sinks) read_sinks(*sinks);
    expect(packed_ == cu_seqlens_k.has_value(), "cu_seqlens_k", "must come with cu_seqlens_q");
    if (packed_) {
      read_offsets(*cu_seqlens_q, *cu_seqlens_k);
    } else if (queries_ > 0) {
      for (Index n = 0; n < batch_; ++n) sequences.push_back({n, 0, 0, queries_, keys_});
    }
  }

  View query_rows(const Array& array, const char* name, Index size) const {
    return rows(array, name, queries_, heads_, size, problem.dtype);
  }

  View key_rows(const Array& array, const char* name, Index size, Dtype dtype) const {
    return rows(array, name, keys_, problem.kv_heads, size, dtype);
  }

  // One float for each head and query, like LSE.
  View row_scalars(const Array& array, const char* name) const {
    const size_t axis = check(array, name, {heads_, queries_}, Dtype::kFloat32);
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
  // Returns the first axis after the batch.
  size_t check(const Array& array, const char* name, std::initializer_list<Index> shape,
               Dtype dtype) const {
    const size_t first = packed_ ? 0 : 1;
    expect(array.ndim() == first + shape.size() && (packed_ || Index(array.shape(0)) == batch_) &&
               std::equal(shape.begin(), shape.end(), array.shape_ptr() + first),
           name, "has the wrong shape");
    expect(dtype_of(array, name) == dtype, name, "has the wrong dtype");
    return first;
  }

  View rows(const Array& array, const char* name, Index tokens, Index heads, Index size,
            Dtype dtype) const {
    const size_t axis = check(array, name, {tokens, heads, size}, dtype);
    expect(size == 1 || array.size() == 0 || array.stride(axis + 2) == 1, name,
           "must be contiguous within a head");
    return {data_of(array, name), packed_ ? 0 : stride_of(array, 0), stride_of(array, axis),
            stride_of(array, axis + 1)};
  }

  void read_key_mask(const Array& array) {
    expect(!packed_, "key_mask", "belongs to dense calls");
    check(array, "key_mask", {keys_}, Dtype::kBool);
    problem.key_mask = {data_of(array, "key_mask"), Dtype::kBool, stride_of(array, 0), 0, 0,
                        stride_of(array, 1)};
  }

  void read_mask(const Array& array) {
    expect(!packed_ && array.ndim() == 4, "mask", "must have four dimensions, in a dense call");
    const Index full[] = {batch_, heads_, queries_, keys_};
    for (size_t axis = 0; axis < 4; ++axis) {
      expect(array.shape(axis) == 1 || Index(array.shape(axis)) == full[axis], "mask",
             "does not broadcast");
    }
    problem.mask = {data_of(array, "mask"), dtype_of(array, "mask"), stride_of(array, 0),
                    stride_of(array, 1),    stride_of(array, 2),     stride_of(array, 3)};
  }

  void read_sinks(const Array& array) {
    expect(array.ndim() == 1 && Index(array.shape(0)) == heads_ &&
               dtype_of(array, "sinks") == Dtype::kFloat32,
           "sinks", "must hold one float32 for each head");
    const float* data = reinterpret_cast<const float*>(data_of(array, "sinks"));
    for (Index head = 0; head < heads_; ++head) sinks_.push_back(data[head * array.stride(0)]);
    problem.sinks = sinks_.data();
  }

  // A copy, since another thread may overwrite the original while the kernel runs.
  static std::vector<Index> offsets(const Array& array, const char* name, Index tokens) {
    expect(array.ndim() == 1 && array.size() > 0 && array.dtype() == nb::dtype<std::int32_t>(),
           name, "must be a list of int32");
    const auto* data = reinterpret_cast<const std::int32_t*>(data_of(array, name));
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
      sequences.push_back({0, q[n], k[n], q[n + 1] - q[n], k[n + 1] - k[n]});
    }
  }

  Optional owned_[5];  // `problem` points into these
  bool packed_;
  Index batch_, queries_, keys_, heads_;
  std::vector<float> sinks_;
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
                bool has_all_keys, int threads) const {
    Problem& problem = call.problem;
    problem.has_all_keys = has_all_keys;
    problem.out = call.query_rows(out, "out", problem.value_dim);
    problem.d_out = call.query_rows(d_out, "d_out", problem.value_dim);
    problem.lse = call.row_scalars(lse, "lse");
    problem.delta = call.row_scalars(delta, "delta");
    problem.dq = call.query_rows(dq, "dq", problem.head_dim);
    problem.dk = call.key_rows(dk, "dk", problem.head_dim, Dtype::kFloat32);
    problem.dv = call.key_rows(dv, "dv", problem.value_dim, Dtype::kFloat32);
    nb::gil_scoped_release released;
    hotshoe::backward(*kernels, problem, call.sequences, std::max(threads, 1),
                      raise_pending_signal);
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
    expect(!call.problem.sinks, "sinks", "cannot be part of a repeat");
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
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Array&, const Array&, const Array&, const Optional&, const Optional&,
                    const Optional&, const Optional&, const Optional&, double, Index, Index,
                    double>(),
           "q"_a, "k"_a, "v"_a, "cu_seqlens_q"_a.none(), "cu_seqlens_k"_a.none(),
           "key_mask"_a.none(), "mask"_a.none(), "sinks"_a.none(), "scale"_a, "left"_a, "right"_a,
           "softcap"_a);
  nb::class_<Kernel>(module, "Kernel")
      .def(nb::init<const std::string&>())
      .def("forward", &Kernel::forward, "call"_a, "out"_a, "lse"_a.none(), "threads"_a)
      .def("backward", &Kernel::backward)
      .def("multiply_add", &Kernel::multiply_add)
      .def("read", &Kernel::read);
  nb::class_<Repeat>(module, "Repeat")
      .def(nb::init<const Kernel&, Call&, const Array&, const Optional&>(), "kernel"_a, "call"_a,
           "out"_a, "lse"_a.none())
      .def("run", &Repeat::run);
}
