// A thread pool whose caller never waits for a thread that has not started. Actors share cores, and
// an OpenMP barrier would stall each of a step's hundreds of ops on whichever thread is
// descheduled.
#include "thread_pool.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "../kernels.h"

namespace tandem {
namespace {

struct Job {
  const std::function<void(int)>& task;
  int count;
  std::atomic<int> next{0};

  void run_tasks() {
    for (int i = next++; i < count; i = next++) task(i);
  }
};

class Pool {
 public:
  void resize(int threads) {
    const std::lock_guard<std::mutex> one_caller(caller_);
    wanted_ = threads - 1;
    for (; started_ < wanted_; ++started_) std::thread(&Pool::work, this, started_).detach();
  }

  int size() const { return wanted_ + 1; }

  void run(Job& job) {
    const std::lock_guard<std::mutex> one_caller(caller_);
    job_ = &job;
    {
      const std::lock_guard<std::mutex> lock(sleep_);
      ++round_;
    }
    wake_.notify_all();
    job.run_tasks();
    job_ = nullptr;
    const auto is_done = [&] { return busy_threads_ == 0; };
    if (!spin_until(is_done)) {
      std::unique_lock<std::mutex> lock(sleep_);
      done_.wait(lock, is_done);
    }
  }

 private:
  void work(int index) {
    for (uint64_t seen = 0;;) {
      const auto has_work = [&] { return round_ != seen && index < wanted_; };
      if (!spin_until(has_work)) {
        std::unique_lock<std::mutex> lock(sleep_);
        wake_.wait(lock, has_work);
      }
      seen = round_;
      ++busy_threads_;  // before the job is read, so that it stays alive while we use it
      if (Job* job = job_) job->run_tasks();
      if (--busy_threads_ == 0) {
        const std::lock_guard<std::mutex> lock(sleep_);
        done_.notify_one();
      }
    }
  }

  std::mutex caller_, sleep_;
  std::condition_variable wake_, done_;
  std::atomic<Job*> job_{nullptr};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> busy_threads_{0}, wanted_{0};
  int started_ = 0;
};

// Never destroyed: its threads may still be asleep when the process exits.
Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

}  // namespace

void set_threads(int count) { pool().resize(std::max(count, 1)); }

int thread_count() { return pool().size(); }

void parallel_for(int count, const std::function<void(int)>& task) {
  Job job{task, count};
  count > 1 ? pool().run(job) : job.run_tasks();
}

}  // namespace tandem
