// What XLA hands a kernel: arrays, options and its threads.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "vector.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// Memory that a thread keeps between calls. Declare it `thread_local`.
class Scratch {
 public:
  float* floats(Index count) {
    size_t vectors = ceil_div(count, kLanes);
#if defined(__SANITIZE_ADDRESS__)
    memory_ = std::vector<Floats>(vectors, splat(__builtin_nanf("")));  // nothing stale may serve
#endif
    if (vectors > memory_.size()) memory_.resize(vectors);
    return reinterpret_cast<float*>(memory_.data());
  }

 private:
  std::vector<Floats> memory_;
};

// No kernel sums across tasks, so results do not depend on the number of threads.
class Threads {
 public:
  explicit Threads(ffi::ThreadPool* pool = nullptr) : pool_(pool) {}

  Index count() const { return pool_ ? std::max<Index>(pool_->num_threads(), 1) : 1; }

  // The caller works too, and waits only for tasks that have begun. So a busy pool cannot
  // deadlock it, and a thread that comes late finds nothing left to do.
  void each(Index tasks, const std::function<void(Index)>& task) const {
    struct Progress {
      std::atomic<Index> taken{0}, done{0};
    };
    auto progress = std::make_shared<Progress>();
    auto work = [progress, tasks, task = &task] {
      for (Index i; (i = progress->taken++) < tasks; ++progress->done) (*task)(i);
    };
    for (Index i = 1; i < std::min(tasks, count()); ++i) pool_->Schedule(decltype(work)(work));
    work();
    while (progress->done < tasks) std::this_thread::yield();
  }

  // Calls `task(begin, end)` on runs of `size` out of `total` items.
  void each_run(Index total, Index size, const std::function<void(Index, Index)>& task) const {
    each(ceil_div(total, size), [&](Index i) { task(i * size, std::min((i + 1) * size, total)); });
  }

 private:
  ffi::ThreadPool* pool_;
};

// The Python side checks types and shapes.
struct Call {
  Threads threads;
  ffi::Dictionary options;
  ffi::RemainingArgs inputs;
  ffi::RemainingRets outputs;

  ffi::AnyBuffer input(int i) const { return *inputs.get<ffi::AnyBuffer>(i); }
  ffi::AnyBuffer output(int i) const { return **outputs.get<ffi::AnyBuffer>(i); }
  Index size(int i, int axis) const { return input(i).dimensions()[axis]; }
  Index option(const char* name) const { return *options.get<int64_t>(name); }
  float real_option(const char* name) const { return *options.get<float>(name); }

  template <class T>
  const T* in(int i) const {
    return static_cast<const T*>(input(i).untyped_data());
  }

  template <class T>
  T* out(int i) const {
    return static_cast<T*>(output(i).untyped_data());
  }
};

using Kernel = void (*)(const Call&);

// Runs the version of a kernel that suits the type of its first input.
inline ffi::Ffi* bind(Kernel in_float32, Kernel in_bfloat16) {
  auto run = [=](ffi::ThreadPool pool, ffi::Dictionary options, ffi::RemainingArgs inputs,
                 ffi::RemainingRets outputs) {
    Call call{Threads(&pool), options, inputs, outputs};
    (call.input(0).element_type() == ffi::BF16 ? in_bfloat16 : in_float32)(call);
    return ffi::Error::Success();
  };
  auto signature = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs().RemainingArgs().RemainingRets();
  return signature.To(run).release();
}
