// The library's entry points, which `native.call` finds by name.

#include "attention.h"
#include "cache.h"
#include "experts.h"
#include "gate.h"
#include "gather.h"
#include "likeliest.h"
#include "loss.h"
#include "norm.h"
#include "packed.h"
#include "products.h"
#include "rotary.h"
#include "update.h"

#define EXPORT(name, in_float32, in_bfloat16)                                          \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* gshard_moe_##name( \
      XLA_FFI_CallFrame* frame) {                                                      \
    static ffi::Ffi* handler = bind(in_float32, in_bfloat16);                          \
    return handler->Call(frame);                                                       \
  }
#define OF_EITHER_TYPE(name) EXPORT(name, name<float>, name<Bfloat16>)
#define OF_ONE_TYPE(name) EXPORT(name, name, name)

OF_EITHER_TYPE(rows_product)
OF_EITHER_TYPE(weights_product)
OF_EITHER_TYPE(experts)
OF_EITHER_TYPE(experts_backward)
OF_EITHER_TYPE(attention)
OF_EITHER_TYPE(attention_backward)
OF_EITHER_TYPE(cross_entropy)
OF_EITHER_TYPE(divergence)
OF_EITHER_TYPE(rms_norm)
OF_EITHER_TYPE(rms_norm_backward)
OF_EITHER_TYPE(rotate)
OF_EITHER_TYPE(mix_rows)
OF_EITHER_TYPE(row_dots)
OF_EITHER_TYPE(packed_product)
OF_EITHER_TYPE(write_cache)
OF_EITHER_TYPE(attend_cache)
OF_EITHER_TYPE(adamw)
OF_EITHER_TYPE(muon)
OF_ONE_TYPE(packed_product_int8)
OF_ONE_TYPE(nothing)
OF_ONE_TYPE(likeliest)
OF_ONE_TYPE(softmax_top_k)
OF_ONE_TYPE(queue_positions)
OF_ONE_TYPE(sum_of_squares)

extern "C" __attribute__((visibility("default"))) int gshard_moe_lanes() { return kLanes; }
extern "C" __attribute__((visibility("default"))) int gshard_moe_panel() { return kTileColumns; }
