// Every task runs once and its writes are seen, whether the threads spin, sleep or outnumber the cores.
// The counters are plain, so that ThreadSanitizer reports any missing order.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>

#include "pool.h"

int main() {
    std::mt19937 random(0);
    const auto outlast_the_spin = [] { std::this_thread::sleep_for(std::chrono::milliseconds(1)); };
    int passed = 0, failed = 0;
    for (int threads : {1, 2, 3, 8}) {
        edge::Pool pool(threads);
        std::vector<int> tasks_by_thread(threads);
        int total = 0;
        bool once = true;
        for (int job = 0; job < 3000; ++job) {
            std::vector<int> runs(random() % 40);
            const int slow_task = job % 20 ? -1 : int(random() % 40);
            pool.run(int(runs.size()), [&](int task, int thread) {
                if (task == slow_task) outlast_the_spin();
                ++runs[task];
                ++tasks_by_thread[thread];
            });
            once &= std::all_of(runs.begin(), runs.end(), [](int count) { return count == 1; });
            total += int(runs.size());
            if (job % 30 == 0) outlast_the_spin();
        }
        const bool shared = threads == 1 || tasks_by_thread[0] < total;
        ++(once && shared ? passed : failed);
    }
    std::printf("%d passed, %d failed\n", passed, failed);
    return failed != 0;
}
