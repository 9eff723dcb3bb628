// Threads that share out numbered tasks.
//
// Tasks are claimed, never assigned, and a job is over when its tasks are: a thread that the system has
// not scheduled holds nobody up unless it is in the middle of one. The caller works too.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace edge {

class Pool {
   public:
    explicit Pool(int threads);
    ~Pool();

    int threads() const { return threads_; }

    // Calls body(task, thread) for each task in [0, tasks). One caller at a time; the body must not throw.
    template <class Body>
    void run(int tasks, const Body& body) {
        if (tasks == 1) return body(0, 0);
        run_job({tasks, &body,
                 [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); }});
    }

   private:
    struct Job {
        int tasks;
        const void* body;
        void (*call)(const void* body, int task, int thread);
    };

    void run_job(const Job& job);
    void claim_tasks(int thread);
    void serve(int thread);
    void stop();

    const int threads_;
    // Read only by a thread that holds a claim, which keeps the job from ending.
    Job job_{};
    alignas(64) std::atomic<int> unclaimed_{0};
    alignas(64) std::atomic<int> unfinished_{0};
    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<bool> caller_asleep_{false}, stopping_{false};
    std::mutex mutex_;
    std::condition_variable work_arrived_, work_finished_;
    std::vector<std::thread> workers_;
};

}  // namespace edge
