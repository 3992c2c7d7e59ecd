// The stand-in's state: its streams, events and memory, and each thread's context.
#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace {

using Address = uintptr_t;
using Handle = uintptr_t;

enum Error {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, INVALID_IMAGE = 200, INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401, NOT_FOUND = 500, NOT_READY = 600, ALREADY_REGISTERED = 712, NOT_REGISTERED = 713,
    UNSUPPORTED = 801, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED, CAPTURE_MERGE, CAPTURE_UNMATCHED,
    CAPTURE_UNJOINED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT, CAPTURE_WRONG_THREAD,
};
enum Schedule { LAZY, RANDOM };
enum Memory { PAGEABLE, PINNED, DEVICE, OVERRUN };
constexpr int DEVICES = 2, NON_BLOCKING = 1, COPY_DEFAULT = 4;
constexpr size_t DEVICE_BYTES = size_t(24) << 30, PAGE = 4096;

struct Stream;
struct Capture;
using Nodes = std::set<size_t>;  // Of a graph, by their numbers.

// The moment at which a stream has run its first `count` operations.
struct Moment {
    Stream* stream = nullptr;
    size_t count = 0;
    bool passed() const;
};

struct Operation {
    std::vector<Moment> after;
    std::function<void()> work;
    size_t age;
};

struct Stream {
    int device;
    unsigned flags = 0;
    size_t done = 0;
    Capture* capture = nullptr;
    Nodes captured;  // What its next work follows, while it captures.
    std::deque<Operation> queue;
    Moment end() { return {this, done + queue.size()}; }
};

bool Moment::passed() const { return !stream || stream->done >= count; }

struct Event { int device; Moment moment; Capture* capture; Nodes captured; };
struct Region {
    size_t size;
    Memory kind;
    int device;
    bool owned;  // By the stand-in. Otherwise it is the program's own memory, which it has registered.
    Address seen_at[DEVICES] = {};  // Where each device's kernels see registered memory.
};

struct World {
    std::recursive_mutex mutex;
    std::map<Address, Region> regions;
    std::vector<Stream*> streams{new Stream{0}, new Stream{1}};  // Each device's default stream comes first.
    std::map<Handle, Stream*> stream_handles;
    std::map<Handle, Event> events;
    std::mt19937 random;
    Schedule schedule = LAZY;
    Handle next_handle = 16;
    size_t used[DEVICES] = {}, clock = 0;
    int registrations_left = -1, running_device = 0;
    size_t most_pinned_bytes = SIZE_MAX;
    bool is_like_windows = false, checks_races = false;
    std::map<std::string, size_t> counts;  // Of each call, by its name, and of a few other things.
    void* twins = nullptr;
}& world = *new World;  // Never destroyed: cupy calls in while the process exits.

// The runtime uses the thread's current context. With none, it makes one on the device that was last set.
constexpr Handle FIRST_CONTEXT = 8;
thread_local Handle context = 0;
thread_local int set_device = 0;
thread_local int last_error = OK;

int current_device() { return context ? context - FIRST_CONTEXT : set_device; }

void count_call(const char* name) {
    context = FIRST_CONTEXT + current_device();
    world.counts[name]++;
    world.counts["calls"]++;
    world.counts["context " + std::to_string(current_device())]++;
}

int fail(Error error) { return last_error = error; }
size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

// The region in which these bytes begin. Its kind is OVERRUN if they go past its end.
Region region_of(Address address, size_t size) {
    auto next = world.regions.upper_bound(address);
    if (next == world.regions.begin()) return {0, PAGEABLE};
    auto [start, region] = *--next;
    if (address >= start + region.size) return {0, PAGEABLE};
    if (address + size > start + region.size) region.kind = OVERRUN;
    return region;
}

Stream* stream_of(Handle handle) {
    if (handle <= 2) return world.streams[current_device()];  // The null, legacy and per-thread default streams.
    auto found = world.stream_handles.find(handle);
    return found == world.stream_handles.end() ? nullptr : found->second;
}

}  // namespace
