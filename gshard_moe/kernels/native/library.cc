// The library's entry points, which `native.call` finds by name.

#include "attention.h"
#include "cache.h"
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
#define ON_ACTIVATIONS(name) EXPORT(name, name<float>, name<Bfloat16>)
#define OF_ONE_TYPE(name) EXPORT(name, name, name)

ON_ACTIVATIONS(rows_product)
ON_ACTIVATIONS(weights_product)
ON_ACTIVATIONS(attention)
ON_ACTIVATIONS(attention_backward)
ON_ACTIVATIONS(cross_entropy)
ON_ACTIVATIONS(divergence)
ON_ACTIVATIONS(rms_norm)
ON_ACTIVATIONS(rms_norm_backward)
ON_ACTIVATIONS(rotate)
ON_ACTIVATIONS(mix_rows)
ON_ACTIVATIONS(row_dots)
ON_ACTIVATIONS(packed_product)
ON_ACTIVATIONS(write_cache)
ON_ACTIVATIONS(attend_cache)
OF_ONE_TYPE(packed_product_int8)
OF_ONE_TYPE(nothing)
OF_ONE_TYPE(likeliest)
OF_ONE_TYPE(softmax_top_k)
OF_ONE_TYPE(queue_positions)
OF_ONE_TYPE(sum_of_squares)
OF_ONE_TYPE(adamw)
OF_ONE_TYPE(muon)

extern "C" __attribute__((visibility("default"))) int gshard_moe_lanes() { return kLanes; }
extern "C" __attribute__((visibility("default"))) int gshard_moe_panel() { return kTileColumns; }
