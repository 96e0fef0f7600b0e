// The kernels as XLA FFI handlers, and a few plain C functions. library.py loads both.
#include "argmax.h"
#include "attention.h"
#include "matmul.h"
#include "xla/ffi/api/ffi.h"

namespace jaxspec {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using Matrix = ffi::BufferR2<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;

int thread_count = 1;

Threads& SharedThreads() {
  static Threads& threads = *new Threads(thread_count);  // Never destroyed: its workers outlive main.
  return threads;
}

// An optional array comes as an empty one.
const int32_t* OrNull(S32 array) { return array.element_count() ? array.typed_data() : nullptr; }

// Calls run(the packed weights, in their own type).
template <typename Run>
ffi::Error WithWeights(ffi::AnyBuffer weights, int64_t outputs, int64_t inputs, Run run) {
  const auto all = weights.dimensions(), shape = all.size() == 4 ? all.last(3) : all;
  if (shape.size() != 3 || shape[0] * kPanel < outputs || shape[1] != inputs || shape[2] != kPanel) {
    return ffi::Error::InvalidArgument("the weights were not packed for this call by this build of the kernels");
  }
  switch (weights.element_type()) {
    case ffi::F32: run(static_cast<const Float32*>(weights.untyped_data())); break;
    case ffi::F16: run(static_cast<const Float16*>(weights.untyped_data())); break;
    case ffi::BF16: run(static_cast<const BFloat16*>(weights.untyped_data())); break;
    default: return ffi::Error::InvalidArgument("the weights must be float32, float16 or bfloat16");
  }
  return ffi::Error::Success();
}

ffi::Error AllocateHandler(ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

ffi::Error TakeRowsHandler(ffi::AnyBuffer weights, S32 rows, ffi::Result<F32> out) {
  const int64_t inputs = out->dimensions().back();
  return WithWeights(weights, 1, inputs, [&](auto* packed) {
    for (size_t i = 0; i < rows.element_count(); ++i) {
      const int64_t row = std::clamp<int64_t>(rows.typed_data()[i], 0, weights.dimensions()[0] * kPanel - 1);
      TakeRow(packed, row, inputs, out->typed_data() + i * inputs);
    }
  });
}

ffi::Error MatmulHandler(Matrix x, ffi::AnyBuffer weights, ffi::Result<F32> out) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = out->dimensions().back();
  return WithWeights(weights, outputs, inputs, [&](auto* packed) {
    Matmul(SharedThreads(), RowTiles(x.typed_data(), rows, inputs), packed, outputs, out->typed_data());
  });
}

ffi::Error ExpertMatmulHandler(Matrix x, ffi::AnyBuffer stack, S32 experts, ffi::Result<F32> out) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = out->dimensions().back();
  const auto shape = stack.dimensions();
  const int32_t* chosen = experts.typed_data();
  if (shape.size() != 4 || shape[1] != CeilDiv(outputs, kPanel) ||
      std::any_of(chosen, chosen + rows, [&](int32_t expert) { return expert >= shape[0]; })) {
    return ffi::Error::InvalidArgument("the stack does not hold the matrices that this call names");
  }
  return WithWeights(stack, outputs, inputs, [&](auto* packed) {
    Matmul(SharedThreads(), RowTiles(x.typed_data(), rows, inputs, chosen), packed, outputs, out->typed_data());
  });
}

ffi::Error ArgmaxHandler(Matrix x, ffi::AnyBuffer weights, F32 temperatures, U32 keys, S32 token_ids,
                         ffi::Result<S32> ids, ffi::Result<F32> scores, int64_t outputs, int64_t vocab_size,
                         float soft_cap) {
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1];
  const ArgmaxOptions options{temperatures.typed_data(), keys.typed_data(), OrNull(token_ids), vocab_size, soft_cap};
  return WithWeights(weights, outputs, inputs, [&](auto* packed) {
    Argmax(SharedThreads(), RowTiles(x.typed_data(), rows, inputs), packed, outputs, options, ids->typed_data(),
           scores->typed_data());
  });
}

ffi::Error AttentionHandler(F32 queries, F32 pages, S32 page_table, S32 starts, S32 counts, S32 anchors,
                            ffi::Result<F32> out, float scale, int64_t window, bool causal) {
  const auto q = queries.dimensions(), kv = pages.dimensions();
  if (kv[3] % kLanes) return ffi::Error::InvalidArgument("the page size must be a multiple of the vector width");
  std::fill_n(out->typed_data(), out->element_count(), 0.0f);
  Attention{queries.typed_data(), pages.typed_data(), page_table.typed_data(), starts.typed_data(), counts.typed_data(),
            OrNull(anchors), out->typed_data(), q[0], q[1], q[2], kv[2], q[3], kv[3], page_table.dimensions()[1], window,
            scale, causal}
      .Run(SharedThreads());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(allocate, AllocateHandler, ffi::Ffi::Bind().Ret<ffi::AnyBuffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(take_rows, TakeRowsHandler, ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<S32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(matmul, MatmulHandler, ffi::Ffi::Bind().Arg<Matrix>().Arg<ffi::AnyBuffer>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(expert_matmul, ExpertMatmulHandler,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<ffi::AnyBuffer>().Arg<S32>().Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(argmax, ArgmaxHandler,
                              ffi::Ffi::Bind().Arg<Matrix>().Arg<ffi::AnyBuffer>().Arg<F32>().Arg<U32>().Arg<S32>()
                                  .Ret<S32>().Ret<F32>()
                                  .Attr<int64_t>("outputs").Attr<int64_t>("vocab_size").Attr<float>("soft_cap"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(attention, AttentionHandler,
                              ffi::Ffi::Bind().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
                                  .Ret<F32>().Attr<float>("scale").Attr<int64_t>("window").Attr<bool>("causal"));

extern "C" {

int panel_width() { return kPanel; }

void set_thread_count(int count) { thread_count = count; }

// 0: portable only; 1: AVX2 too; 2: AVX-512 too.
int processor_level() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return __builtin_cpu_supports("avx512f") ? 2 : 1;
#endif
  return 0;
}

void pack_panels(const void* matrix, int64_t outputs, int64_t inputs, int item_bytes, void* packed) {
  if (item_bytes == 2) {
    PackPanels(static_cast<const uint16_t*>(matrix), outputs, inputs, static_cast<uint16_t*>(packed));
  } else {
    PackPanels(static_cast<const uint32_t*>(matrix), outputs, inputs, static_cast<uint32_t*>(packed));
  }
}

}  // extern "C"

#pragma GCC visibility pop

}  // namespace jaxspec
