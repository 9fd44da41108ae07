// A thread pool for jobs of some tens of microseconds, on cores that other programs may want.
//
// Each thread starts on its own run of tasks, so that it reads memory in order, and then takes
// from the others' runs. A job never waits for a thread that has not begun, and idle threads
// sleep after a short spin: a barrier or a long spin would stall whenever a core is taken.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

class Pool {
 public:
  static constexpr int MAX_THREADS = 64;

  template <class Task> void run(int threads, int64_t count, const Task& task) {
    threads = std::min<int64_t>({threads, count, MAX_THREADS});
    std::unique_lock owner(busy_, std::defer_lock);
    if (threads < 2 || !owner.try_lock()) {  // another MLX stream may have the pool
      for (int64_t i = 0; i < count; i++) task(i);
      return;
    }
    for (; started_ < threads; started_++) std::thread(&Pool::serve, this, started_).detach();
    for (int t = 0; t < threads; t++) runs_[t].next = count * t / threads, runs_[t].end = count * (t + 1) / threads;
    task_ = &task;
    invoke_ = [](const void* task, int64_t i) { (*static_cast<const Task*>(task))(i); };
    open_to_ = threads;
    job_++;
    job_.notify_all();

    work(0, threads);
    open_to_ = 0;
    for (int inside; (inside = inside_);) await_change(inside_, inside, false);
  }

 private:
  static void await_change(const std::atomic<int>& value, int old, bool share_core) {
    using namespace std::chrono;
    for (auto deadline = steady_clock::now() + 100us; steady_clock::now() < deadline;) {
      if (value != old) return;
      if (share_core) std::this_thread::yield();
    }
    value.wait(old);
  }

  void work(int self, int threads) {
    for (int t = 0; t < threads; t++) {
      Run& run = runs_[(self + t) % threads];
      for (int64_t i; (i = run.next++) < run.end;) invoke_(task_, i);
    }
  }

  void serve(int self) {
    for (;;) {
      int job = job_;
      inside_++;  // before looking, so that `run` cannot return between the look and the work
      if (int threads = open_to_; self < threads) work(self, threads);
      if (--inside_ == 0) inside_.notify_all();
      await_change(job_, job, true);
    }
  }

  struct alignas(64) Run { std::atomic<int64_t> next; int64_t end; } runs_[MAX_THREADS];
  alignas(64) std::atomic<int> job_ = 0, open_to_ = 0;
  const void* task_;
  void (*invoke_)(const void*, int64_t);
  alignas(64) std::atomic<int> inside_ = 0;
  std::mutex busy_;
  int started_ = 1;
};

inline Pool& pool() {
  static Pool* instance = new Pool;  // never freed: its threads outlive static destructors
  return *instance;
}
