// The kernels as XLA FFI handlers, and a few plain C functions. library.py loads both.
#include <sys/mman.h>

#include "argmax.h"
#include "attention.h"
#include "group_search.h"
#include "grouped_matmul.h"
#include "matmul.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace jaxspec {

// These are what the shape of grouped weights does not say. Other weights ignore them.
struct GroupFormat {
  int64_t terms;
  bool is_fp4;
};

}  // namespace jaxspec

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxspec::GroupFormat, xla::ffi::StructMember<int64_t>("terms"),
                                      xla::ffi::StructMember<bool>("is_fp4"));

namespace jaxspec {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;

int thread_count = 1;

Threads& SharedThreads() {
  static Threads& threads = *new Threads(thread_count);  // It is never destroyed: its workers outlive main.
  return threads;
}

// Returns null for an empty array, which is how Python passes None.
template <typename Buffer>
auto* OrNull(Buffer array) { return array.element_count() ? array.typed_data() : nullptr; }

template <typename Buffer>
int64_t CountRows(const Buffer& array) { return array.element_count() / std::max<int64_t>(array.dimensions().back(), 1); }

// Returns how many axes one packed matrix has. A stack of experts has one more.
size_t PackedRank(const ffi::AnyBuffer& weights) { return weights.element_type() == ffi::U32 ? 4 : 3; }

// Checks the shape of the packed weights, then calls `run` with them as a Packed or a Grouped of their type.
template <typename Run>
ffi::Error WithWeights(ffi::AnyBuffer weights, F32 scales, GroupFormat format, int64_t outputs, int64_t inputs, Run run) {
  const auto misfit = [] {
    return ffi::Error::InvalidArgument("the weights were not packed for this call by this build of the kernels");
  };
  if (weights.dimensions().size() < PackedRank(weights)) return misfit();
  const auto shape = weights.dimensions().last(PackedRank(weights));
  if (shape[0] * kPanel < outputs || shape.back() != kPanel) return misfit();
  if (weights.element_type() == ffi::U32) {
    const int64_t group = inputs / std::max<int64_t>(shape[1], 1), group_bits = 32 * (shape[2] - 1);
    const auto* words = static_cast<const uint32_t*>(weights.untyped_data());
    const int64_t largest = format.is_fp4 ? kLargestFp4Group : kLargestGroup;
    if (group * shape[1] != inputs || group % 8 || group > largest || format.terms < 1) return misfit();
    if (group_bits == 4 * group) run(Grouped<4>{words, outputs, group, format.terms, format.is_fp4});
    else if (group_bits == 8 * group && !format.is_fp4) run(Grouped<8>{words, outputs, group, format.terms});
    else return misfit();
    return ffi::Error::Success();
  }
  if (shape[1] != inputs || (OrNull(scales) && scales.dimensions().back() < outputs)) return misfit();
  const auto run_as = [&](auto type) {
    using Weight = decltype(type);
    run(Packed<Weight>{static_cast<const Weight*>(weights.untyped_data()), OrNull(scales), outputs});
    return ffi::Error::Success();
  };
  switch (weights.element_type()) {
    case ffi::F32: return run_as(Float32{});
    case ffi::F16: return run_as(Float16{});
    case ffi::BF16: return run_as(BFloat16{});
    case ffi::S8: return run_as(Int8{});
    default: return ffi::Error::InvalidArgument("the weights must be float32, float16, bfloat16 or int8");
  }
}

ffi::Error AllocateHandler(ffi::Result<ffi::AnyBuffer> array) {
#ifdef MADV_HUGEPAGE  // Without huge pages, attention would take a TLB miss for each page of the KV cache.
  constexpr uintptr_t kHuge = 1 << 21;
  const uintptr_t start = reinterpret_cast<uintptr_t>(array->untyped_data());
  const uintptr_t begin = (start + kHuge - 1) & -kHuge, end = (start + array->size_bytes()) & -kHuge;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return ffi::Error::Success();
}

ffi::Error TakeRowsHandler(ffi::AnyBuffer weights, F32 scales, GroupFormat format, S32 rows, ffi::Result<F32> out) {
  const int64_t inputs = out->dimensions().back();
  const int64_t outputs = OrNull(scales) ? scales.element_count() : weights.dimensions()[0] * kPanel;
  return WithWeights(weights, scales, format, outputs, inputs, [&](auto packed) {
    for (size_t i = 0; i < rows.element_count(); ++i) {
      TakeRow(packed, std::clamp<int64_t>(rows.typed_data()[i], 0, outputs - 1), inputs, out->typed_data() + i * inputs);
    }
  });
}

ffi::Error MatmulHandler(Matrix x, ffi::AnyBuffer weights, F32 scales, GroupFormat format, ffi::Result<F32> out) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1];
  return WithWeights(weights, scales, format, out->dimensions().back(), inputs, [&](auto packed) {
    Matmul(SharedThreads(), ProductOf(SharedThreads(), {x.typed_data(), rows, inputs}, packed), out->typed_data());
  });
}

ffi::Error ExpertMatmulHandler(Matrix x, ffi::AnyBuffer stack, F32 scales, GroupFormat format, S32 experts,
                               ffi::Result<F32> out) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = out->dimensions().back();
  const auto shape = stack.dimensions();
  const int32_t* chosen = experts.typed_data();
  if (shape.size() != PackedRank(stack) + 1 || shape[1] != CeilDiv(outputs, kPanel) ||
      std::any_of(chosen, chosen + rows, [&](int32_t expert) { return expert >= shape[0]; })) {
    return ffi::Error::InvalidArgument("the stack does not hold the matrices that this call names");
  }
  return WithWeights(stack, scales, format, outputs, inputs, [&](auto packed) {
    Matmul(SharedThreads(), ProductOf(SharedThreads(), {x.typed_data(), rows, inputs, chosen}, packed), out->typed_data());
  });
}

ffi::Error ArgmaxHandler(Matrix x, ffi::AnyBuffer weights, F32 scales, GroupFormat format, F32 temperatures, U32 keys,
                         S32 token_ids, ffi::Result<S32> ids, ffi::Result<F32> scores, int64_t outputs,
                         int64_t vocab_size, float soft_cap) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1];
  const ArgmaxOptions options{temperatures.typed_data(), keys.typed_data(), OrNull(token_ids), vocab_size, soft_cap};
  return WithWeights(weights, scales, format, outputs, inputs, [&](auto packed) {
    Argmax(SharedThreads(), ProductOf(SharedThreads(), {x.typed_data(), rows, inputs}, packed), options, ids->typed_data(),
           scores->typed_data());
  });
}

ffi::Error TopTwoHandler(F32 logits, F32 temperatures, U32 keys, ffi::Result<S32> ids, ffi::Result<F32> scores,
                         ffi::Result<F32> runners_up) {
  const int64_t size = logits.dimensions().back();
  const ArgmaxOptions options{temperatures.typed_data(), keys.typed_data(), nullptr, size, 0};
  ForRows(SharedThreads(), CountRows(logits), size, [&](int64_t row) {
    Best best;
    best.Scan(options, row, 0, logits.typed_data() + row * size, size);
    ids->typed_data()[row] = best.Winner();
    scores->typed_data()[row] = best.score;
    runners_up->typed_data()[row] = best.runner_up;
  });
  return ffi::Error::Success();
}

ffi::Error AttentionHandler(F32 queries, F32 pages, S32 page_table, S32 starts, S32 counts, S32 anchors, F32 sinks,
                            ffi::Result<F32> out, float scale, int64_t window, bool causal) {
  const auto q = queries.dimensions(), kv = pages.dimensions();
  if (kv[3] != kPage) return ffi::Error::InvalidArgument("a page must hold 16 positions");
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  Attention{queries.typed_data(), pages.typed_data(), page_table.typed_data(), starts.typed_data(), counts.typed_data(),
            OrNull(anchors), OrNull(sinks), out->typed_data(), q[0], q[1], q[2], kv[2], q[3], out->dimensions()[3],
            page_table.dimensions()[1], window, scale, causal, /*is_latent=*/kv[1] == 1}
      .Run(SharedThreads());
  return ffi::Error::Success();
}

// The result is the first argument, updated in place.
ffi::Error WritePagesHandler(F32, F32 keys, F32 values, S32 page_ids, S32 offsets, ffi::Result<F32> pages) {
  const int64_t count = pages->dimensions()[0], heads = pages->dimensions()[2], dim = pages->dimensions()[4];
  ForRows(SharedThreads(), heads, kPage * page_ids.element_count() * dim, [&](int64_t head) {
    for (size_t token = 0; token < page_ids.element_count(); ++token) {
      const int64_t page = page_ids.typed_data()[token], from = (token * heads + head) * dim;
      if (page < 0 || page >= count) continue;
      float* key_page = pages->typed_data() + (page * 2 * heads + head) * kPage * dim;
      WriteEntry(keys.typed_data() + from, values.typed_data() + from, dim, offsets.typed_data()[token] & (kPage - 1),
                 key_page, key_page + heads * kPage * dim);
    }
  });
  return ffi::Error::Success();
}

ffi::Error NormaliseHandler(F32 x, F32 gain, ffi::Result<F32> out, float epsilon) {
  const int64_t size = x.dimensions().back();
  ForRows(SharedThreads(), CountRows(x), size, [&](int64_t row) {
    Normalise(x.typed_data() + row * size, OrNull(gain), size, epsilon, out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

ffi::Error GateHandler(F32 x, ffi::Result<F32> out, bool gelu) {
  const int64_t size = out->dimensions().back();
  ForRows(SharedThreads(), CountRows(x), 4 * size, [&](int64_t row) {
    Gate(x.typed_data() + 2 * row * size, size, gelu, out->typed_data() + row * size);
  });
  return ffi::Error::Success();
}

ffi::Error RotateHandler(F32 x, F32 cos, F32 sin, ffi::Result<F32> out) {
  const int64_t heads = x.dimensions()[2], dim = x.dimensions()[3], pairs = cos.dimensions().back();
  if (2 * pairs > dim) return ffi::Error::InvalidArgument("there are more angles than pairs in a head");
  ForRows(SharedThreads(), CountRows(x), dim, [&](int64_t row) {
    const int64_t angles = row / heads * pairs;
    Rotate(x.typed_data() + row * dim, cos.typed_data() + angles, sin.typed_data() + angles, pairs, dim,
           out->typed_data() + row * dim);
  });
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

#define HANDLER(name, function, signature) XLA_FFI_DEFINE_HANDLER_SYMBOL(name, function, ffi::Ffi::Bind() signature)
#define WEIGHTS Arg<ffi::AnyBuffer>().Arg<F32>().Attr<GroupFormat>("format")

HANDLER(allocate, AllocateHandler, .Ret<ffi::AnyBuffer>());
HANDLER(take_rows, TakeRowsHandler, .WEIGHTS.Arg<S32>().Ret<F32>());
HANDLER(matmul, MatmulHandler, .Arg<Matrix>().WEIGHTS.Ret<F32>());
HANDLER(expert_matmul, ExpertMatmulHandler, .Arg<Matrix>().WEIGHTS.Arg<S32>().Ret<F32>());
HANDLER(argmax, ArgmaxHandler, .Arg<Matrix>().WEIGHTS.Arg<F32>().Arg<U32>().Arg<S32>().Ret<S32>().Ret<F32>()
                               .Attr<int64_t>("outputs").Attr<int64_t>("vocab_size").Attr<float>("soft_cap"));
HANDLER(top_two, TopTwoHandler, .Arg<F32>().Arg<F32>().Arg<U32>().Ret<S32>().Ret<F32>().Ret<F32>());
HANDLER(attention, AttentionHandler, .Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<F32>()
                                     .Ret<F32>().Attr<float>("scale").Attr<int64_t>("window").Attr<bool>("causal"));
HANDLER(write_pages, WritePagesHandler, .Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Ret<F32>());
HANDLER(normalise, NormaliseHandler, .Arg<F32>().Arg<F32>().Ret<F32>().Attr<float>("epsilon"));
HANDLER(gate, GateHandler, .Arg<F32>().Ret<F32>().Attr<bool>("gelu"));
HANDLER(rotate, RotateHandler, .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>());

extern "C" {

int panel_width() { return kPanel; }

void set_thread_count(int count) { thread_count = count; }

// Returns the best build that this processor can run: 0 for portable, 1 for AVX2, 2 for AVX-512 or 3 for its VNNI.
int processor_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512bw")) return 1;
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}

void search_groups(const float* weights, int64_t groups, int size, uint8_t* codes, float* scales, uint8_t* zeros) {
  SearchGroups(SharedThreads(), weights, groups, size, codes, scales, zeros);
}

void pack_panels(const void* matrix, int64_t outputs, int64_t inputs, int item_bytes, void* packed) {
  if (item_bytes == 1) {
    PackPanels(SharedThreads(), static_cast<const uint8_t*>(matrix), outputs, inputs, static_cast<uint8_t*>(packed));
  } else if (item_bytes == 2) {
    PackPanels(SharedThreads(), static_cast<const uint16_t*>(matrix), outputs, inputs, static_cast<uint16_t*>(packed));
  } else {
    PackPanels(SharedThreads(), static_cast<const uint32_t*>(matrix), outputs, inputs, static_cast<uint32_t*>(packed));
  }
}

// Reads memory to measure its bandwidth. Each thread reads `streams` ranges at once. The result is returned only so
// that the compiler cannot remove the reads.
uint32_t read_memory(const char* memory, int64_t bytes, int streams) {
  std::atomic<uint32_t> result{0};
  const int64_t tasks = 8 * SharedThreads().count(), length = bytes / tasks / streams / 64 * 64;
  SharedThreads().For(tasks, [&](int64_t task) {
    Words seen = {};
    for (int64_t at = 0; at < length; at += 64) {
      for (int stream = 0; stream < streams; ++stream) {
        const char* line = memory + (task * streams + stream) * length + at;
        __builtin_prefetch(line + 2048);
        seen |= Load<Words>(line);
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) result |= seen[lane];
  });
  return result;
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace jaxspec
