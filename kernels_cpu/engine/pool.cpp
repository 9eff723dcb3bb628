#include "pool.h"

#include <algorithm>
#include <chrono>

#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

namespace edge {
namespace {

// Longer than the gaps between a token's operations, since waking a thread costs tens of microseconds.
constexpr std::chrono::microseconds kSpinTime{300};

void relax() {
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

template <class Ready>
bool spin_until(const Ready& ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
        for (int i = 0; i < 32; ++i) {
            if (ready()) return true;
            relax();
        }
    } while (std::chrono::steady_clock::now() < deadline);
    return false;
}

}  // namespace

Pool::Pool(int threads) : threads_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    {
        const std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    work_arrived_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

// A sleeper announces itself and then looks; a waker publishes and then looks for sleepers. These
// accesses are sequentially consistent, so one of the two always sees the other.
void Pool::run_job(const Job& job) {
    job_ = job;
    unfinished_ = job.tasks;
    unclaimed_ = job.tasks;
    if (sleepers_ > 0) {
        const std::lock_guard lock(mutex_);
        work_arrived_.notify_all();
    }
    claim_tasks(0);

    const auto finished = [this] { return unfinished_ == 0; };
    if (spin_until(finished)) return;
    std::unique_lock lock(mutex_);
    caller_asleep_ = true;
    work_finished_.wait(lock, finished);
    caller_asleep_ = false;
}

void Pool::claim_tasks(int thread) {
    for (int left = unclaimed_; left > 0;) {
        // Long runs first, which read memory in order; single tasks last, so that all finish together.
        const int count = std::max(1, left / (2 * threads_));
        if (!unclaimed_.compare_exchange_weak(left, left - count)) continue;
        const int first = job_.tasks - left;
        for (int task = first; task < first + count; ++task) job_.call(job_.body, task, thread);
        if (unfinished_.fetch_sub(count) == count && caller_asleep_) {
            const std::lock_guard lock(mutex_);
            work_finished_.notify_one();
        }
        left = unclaimed_;
    }
}

void Pool::serve(int thread) {
    const auto wanted = [this] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
        if (!spin_until(wanted)) {
            std::unique_lock lock(mutex_);
            ++sleepers_;
            work_arrived_.wait(lock, wanted);
            --sleepers_;
        }
        claim_tasks(thread);
    }
}

}  // namespace edge
