// A parallel loop that starts in under a microsecond. A small model's step runs hundreds of loops of about 50 us each,
// which is about what waking a sleeping thread costs, so the workers spin between loops and sleep only between steps.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace jaxspec {

class Threads {
 public:
  using Body = std::function<void(int64_t)>;

  explicit Threads(int count) : count_(count) {
    for (int i = 1; i < count; ++i) std::thread([this] { Serve(); }).detach();
  }

  int count() const { return count_; }

  // Runs body(0) to body(tasks - 1). The caller works too, and never waits for a worker that has no task.
  void For(int64_t tasks, const Body& body) {
    std::unique_lock<std::mutex> turn(one_loop_, std::try_to_lock);
    if (!turn || tasks <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task);
      return;
    }
    body_ = &body;
    tasks_ = unfinished_ = tasks;
    unclaimed_ = tasks;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    Work();
    for (int spins = 0; unfinished_ > 0; ++spins) Relax(spins);
  }

 private:
  static constexpr std::chrono::microseconds kSpinTime{300};

  static void Relax(int spins) {
    if (spins % 64 == 63) return std::this_thread::yield();  // There may be more threads than cores.
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void Work() {
    // body_ and tasks_ are read only after a task is claimed, because For cannot return until that task is finished.
    for (int64_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      (*body_)(tasks_ - left);
      --unfinished_;
      left = unclaimed_;
    }
  }

  [[noreturn]] void Serve() {
    for (;; Work()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      for (int spins = 0; unclaimed_ == 0 && std::chrono::steady_clock::now() < deadline; ++spins) Relax(spins);
      if (unclaimed_ > 0) continue;
      std::unique_lock<std::mutex> lock(sleep_);
      ++sleepers_;
      wake_.wait(lock, [this] { return unclaimed_ > 0; });
      --sleepers_;
    }
  }

  const int count_;
  const Body* body_ = nullptr;
  int64_t tasks_ = 0;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  std::mutex one_loop_, sleep_;
  std::condition_variable wake_;
};

}  // namespace jaxspec
