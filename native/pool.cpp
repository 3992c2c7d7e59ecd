// Worker threads that run batches of jobs without the GIL, and the C interface that ctypes calls.
//
// A worker takes one block all the way, from the disk to the engine's arrays. So while one copies, the others read.
#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "core.h"

namespace {

constexpr int MAX_THREADS = 96;  // With those that replace threads which are stuck in a system call.
// A read through the page cache is copied a second time. With more reads at once, a read's pages have left the CPU's
// cache before that copy.
constexpr int MAX_BUFFERED_READS = 10;
constexpr int64_t MAX_COPY_SHARES = 8;               // A few threads use all of the memory's bandwidth.
constexpr int64_t MIN_COPY_SHARE_BYTES = 256 << 10;  // A smaller share is copied sooner than a thread wakes.

// How many jobs, from `first` on, one worker must take together: an entry's blocks are hashed in order.
int64_t jobs_together(const Job* first, const Job* end) {
    return std::find_if(first + 1, end, [](const Job& job) { return job.op != DIGEST_MORE; }) - first;
}

// Does the part of the jobs that needs no disk.
void run_in_memory(Job* jobs, int64_t count, const View* views) {
    if (jobs->op == DIGEST) digest_blocks(jobs, count, views);
    else if (jobs->op == TOUCH) touch(*jobs);
    else if (jobs->op == COPY_RUNS) copy_runs(reinterpret_cast<const Run*>(jobs->pieces), jobs->piece_count);
    else copy_pieces(*jobs, views);
}

// Divides runs into jobs of about the same number of bytes.
std::vector<Job> share_out(const Run* runs, int64_t count) {
    int64_t total_bytes = 0;
    for (int64_t i = 0; i < count; i++) total_bytes += runs[i].size;
    const int64_t share_bytes = std::max(MIN_COPY_SHARE_BYTES, total_bytes / MAX_COPY_SHARES);
    std::vector<Job> jobs;
    for (int64_t i = 0; i < count; i++) {
        if (jobs.empty() || jobs.back().size >= share_bytes) {
            jobs.emplace_back();
            jobs.back().op = COPY_RUNS;
            jobs.back().pieces = reinterpret_cast<int64_t>(runs + i);
        }
        jobs.back().piece_count++;
        jobs.back().size += runs[i].size;
    }
    return jobs;
}

// Jobs that were submitted together. The pool's mutex guards it.
struct Batch {
    Job* jobs;
    int64_t count;
    const View* views;
    bool background;
    int64_t started = 0;     // Jobs.
    int64_t in_disk = 0;     // Workers that are inside a read or a write.
    int64_t copying = 0;     // Workers that are using the engine's arrays.
    int64_t finished = 0;    // Jobs.
    bool abandoned = false;  // The caller gave up waiting, so no job may touch the engine's arrays again.
    std::condition_variable changed;
};

struct Pool : std::enable_shared_from_this<Pool> {
    std::mutex mutex;
    std::condition_variable work;
    std::deque<Batch*> foreground, background;  // Batches that have jobs which no worker has started.
    int threads = 0;
    int background_limit = 0;    // The most background jobs that may use the disk at once.
    int background_running = 0;  // Background jobs that are using the disk.
    int foreground_reading = 0;  // Foreground jobs that are using the disk.
    bool closed = false;

    // Threads are detached, so that one stuck in the kernel cannot hold up the exit.
    // Returns false if the system has none to spare.
    bool add_thread() {
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);  // Signals belong to the engine's threads.
        bool started = true;
        try {
            std::thread([self = shared_from_this()] { self->serve(); }).detach();
        } catch (const std::system_error&) {
            started = false;
        }
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
        threads += started;
        return started;
    }

    // The queue from which a worker should take a job now, or null if it should wait.
    // While a request reads, background work keeps just one job going, so that it does not starve.
    std::deque<Batch*>* next_queue() {
        if (!foreground.empty()) {
            const Job& next = foreground.front()->jobs[foreground.front()->started];
            bool is_buffered = next.op == READ && next.direct_fd < 0;
            if (!is_buffered || foreground_reading < MAX_BUFFERED_READS) return &foreground;
        }
        bool allowed = background_running < (foreground_reading ? 1 : background_limit);
        return allowed && !background.empty() ? &background : nullptr;
    }

    void serve() {
        std::unique_lock lock(mutex);
        while (!closed) {
            auto queue = next_queue();
            if (!queue) {
                work.wait(lock);
                continue;
            }
            run_next(*queue->front(), *queue, lock);
        }
    }

    // Runs the next job of a batch that is in this queue.
    void run_next(Batch& batch, std::deque<Batch*>& queue, std::unique_lock<std::mutex>& lock) {
        Job& job = batch.jobs[batch.started];
        const int64_t count = jobs_together(&job, batch.jobs + batch.count);
        batch.started += count;
        if (batch.started == batch.count) queue.erase(std::find(queue.begin(), queue.end(), &batch));
        if (next_queue()) work.notify_one();  // Each worker wakes the next, for as long as there is work.
        run(batch, job, count, lock);
        batch.finished += count;
        if (batch.finished == batch.count || batch.abandoned) batch.changed.notify_all();
    }

    // Runs `count` jobs from `job` on. It is called with the lock held, and releases it for the slow parts.
    void run(Batch& batch, Job& job, int64_t count, std::unique_lock<std::mutex>& lock) {
        int64_t status = DONE;
        if (job.op == READ || job.op == WRITE) {
            int& running = batch.background ? background_running : foreground_reading;
            job.status = IN_FLIGHT;
            batch.in_disk++;
            running++;
            lock.unlock();
            status = job.op == READ ? read_block(job) : write_block(job);
            lock.lock();
            batch.in_disk--;
            // The arrays are the engine's again, and batch_finish has already taken this job off `running`.
            if (batch.abandoned) return;
            running--;
        }
        if (status == DONE && (job.piece_count || job.op < READ)) {
            batch.copying++;
            lock.unlock();
            run_in_memory(&job, count, batch.views);
            lock.lock();
            batch.copying--;
        }
        for (int64_t i = 0; i < count; i++) (&job)[i].status = status;
    }
};

// What Python holds. Each thread has a reference too, so the pool outlives a thread that is stuck.
using Handle = std::shared_ptr<Pool>;

}  // namespace

#define API extern "C" __attribute__((visibility("default")))

// Python compares this with its own count: a checkout can hold a build of older source, which would misread the tables.
API int64_t table_words() { return (sizeof(Job) + sizeof(View) + sizeof(Piece) + sizeof(Run)) / sizeof(int64_t); }

// Starts `threads` workers, or as many as the system allows. Returns null if it allows none.
API Handle* pool_open(int threads, int background_limit) {
    auto pool = std::make_shared<Pool>();
    std::lock_guard lock(pool->mutex);
    while (pool->threads < threads && pool->add_thread()) {}
    // If only a few threads started, background writes must not take them all.
    pool->background_limit = std::clamp(pool->threads / 2, 1, background_limit);
    return pool->threads ? new Handle(pool) : nullptr;
}

API void pool_close(Handle* handle) {
    {
        std::lock_guard lock((*handle)->mutex);
        (*handle)->closed = true;
        (*handle)->work.notify_all();
    }
    delete handle;
}

// Queues the jobs, and returns at once. The caller keeps both tables alive until batch_finish.
API Batch* batch_submit(Handle* handle, Job* jobs, int64_t count, const View* views, int background) {
    Pool& pool = **handle;
    auto batch = new Batch{jobs, count, views, bool(background)};
    std::lock_guard lock(pool.mutex);
    if (count) {
        auto& queue = background ? pool.background : pool.foreground;
        queue.push_back(batch);
    }
    pool.work.notify_one();
    return batch;
}

// Returns once the batch is done, or once none of its jobs has finished for `timeout_s`. After that nothing touches
// the engine's arrays. The result counts the jobs that are stuck in a system call. If there are any, the caller must
// never free the table of jobs or their buffers.
API int64_t batch_finish(Handle* handle, Batch* batch, double timeout_s) {
    Pool& pool = **handle;
    std::unique_lock lock(pool.mutex);
    auto done = [&] { return batch->finished == batch->count; };
    for (int64_t seen = -1; !done() && seen != batch->finished;) {
        seen = batch->finished;
        batch->changed.wait_for(lock, std::chrono::duration<double>(timeout_s), done);
    }
    if (!done()) {
        auto& queue = batch->background ? pool.background : pool.foreground;
        queue.erase(std::remove(queue.begin(), queue.end(), batch), queue.end());
        batch->abandoned = true;
        // Stuck jobs no longer count against the limits, and new threads take the place of theirs.
        int& running = batch->background ? pool.background_running : pool.foreground_reading;
        running -= batch->in_disk;
        for (int64_t i = 0; i < batch->in_disk && pool.threads < MAX_THREADS; i++) pool.add_thread();
        pool.work.notify_one();
        batch->changed.wait(lock, [&] { return batch->copying == 0; });
    }
    int64_t stuck = batch->in_disk;
    if (!stuck) delete batch;
    return stuck;
}

// Returns once all is copied. The caller works too, so the copy ends even if every worker is waiting for the disk.
API void pool_copy_runs(Handle* handle, const Run* runs, int64_t count) {
    Pool& pool = **handle;
    std::vector<Job> jobs = share_out(runs, count);
    Batch batch{jobs.data(), int64_t(jobs.size()), nullptr, false};
    std::unique_lock lock(pool.mutex);
    if (batch.count) pool.foreground.push_front(&batch);
    while (batch.started < batch.count) pool.run_next(batch, pool.foreground, lock);
    batch.changed.wait(lock, [&] { return batch.finished == batch.count; });
}

// Runs jobs on the calling thread. It is for copies so small that waking a worker would cost more.
API void copy_now(Job* jobs, int64_t count, const View* views) {
    for (int64_t i = 0; i < count; i++) {
        if (jobs[i].op != DIGEST_MORE) run_in_memory(jobs + i, jobs_together(jobs + i, jobs + count), views);
        jobs[i].status = DONE;
    }
}
