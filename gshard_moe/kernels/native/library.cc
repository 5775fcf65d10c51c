// The entry points, which `library.call` finds by name. They are built in parts, so that nobody
// waits for kernels that they do not use.

#include "call.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT(name, in_float32, in_bfloat16)                           \
  EXPORTED XLA_FFI_Error* gshard_moe_##name(XLA_FFI_CallFrame* frame) { \
    static ffi::Ffi* handler = bind(in_float32, in_bfloat16);           \
    return handler->Call(frame);                                        \
  }
#define OF_EITHER_TYPE(name) EXPORT(name, name<float>, name<Bfloat16>)
#define OF_ONE_TYPE(name) EXPORT(name, name, name)

#if defined(PART_common)
#include "gate.h"
#include "gather.h"
#include "norm.h"
#include "products.h"
#include "rotary.h"
#include "update.h"

OF_EITHER_TYPE(rows_product)
OF_EITHER_TYPE(weights_product)
OF_EITHER_TYPE(rms_norm)
OF_EITHER_TYPE(rms_norm_backward)
OF_EITHER_TYPE(rotate)
OF_EITHER_TYPE(mix_rows)
OF_EITHER_TYPE(row_dots)
OF_EITHER_TYPE(adamw)
OF_EITHER_TYPE(muon)
OF_ONE_TYPE(softmax_top_k)
OF_ONE_TYPE(queue_positions)
OF_ONE_TYPE(sum_of_squares)

#elif defined(PART_decoding)
#include "cache.h"
#include "likeliest.h"
#include "packed.h"

OF_EITHER_TYPE(packed_product)
OF_EITHER_TYPE(write_cache)
OF_EITHER_TYPE(attend_cache)
OF_ONE_TYPE(packed_product_int8)
OF_ONE_TYPE(nothing)
OF_ONE_TYPE(likeliest)

EXPORTED int gshard_moe_lanes() { return kLanes; }
EXPORTED int gshard_moe_panel() { return kTileColumns; }

#else
#include "attention.h"
#include "experts.h"
#include "loss.h"

#if defined(PART_bfloat16)
#define OF_THIS_TYPE(name) EXPORT(name##_bfloat16, name<Bfloat16>, name<Bfloat16>)
#else
#define OF_THIS_TYPE(name) EXPORT(name##_float32, name<float>, name<float>)
#endif

OF_THIS_TYPE(experts)
OF_THIS_TYPE(experts_backward)
OF_THIS_TYPE(attention)
OF_THIS_TYPE(attention_backward)
OF_THIS_TYPE(cross_entropy)
OF_THIS_TYPE(divergence)
#endif
