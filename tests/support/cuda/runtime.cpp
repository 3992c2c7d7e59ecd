// A stand-in for the CUDA runtime, and the few driver calls that cupy makes, with two devices.
//
// Queued work runs as late as the stream rules allow (LAZY), or at random moments (RANDOM), so a missing wait gives
// wrong bytes. Device memory faults when the host touches it. Kernels run as their CPU twins (twins.cpp).
// It shows the order of operations. It says nothing of speed.
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "twin_abi.h"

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
    world.counts[name]++, world.counts["calls"]++, world.counts["context " + std::to_string(current_device())]++;
}

int fail(Error error) { return last_error = error; }
size_t whole_pages(size_t size) { return (size + PAGE - 1) / PAGE * PAGE; }

Region region_of(Address address, size_t size) {
    auto next = world.regions.upper_bound(address);
    if (next == world.regions.begin()) return {0, PAGEABLE};
    auto [start, region] = *--next;
    if (address >= start + region.size) return {0, PAGEABLE};
    if (address + size > start + region.size) region.kind = OVERRUN;
    return region;
}

Stream* stream_of(Handle handle) {
    if (handle <= 2) return world.streams[current_device()];
    auto found = world.stream_handles.find(handle);
    return found == world.stream_handles.end() ? nullptr : found->second;
}

// Work on one device sees that device's memory alone.
void set_access(int device, int protection) {
    for (auto& [start, region] : world.regions)
        if (region.kind == DEVICE && region.device == device) mprotect((void*)start, whole_pages(region.size), protection);
}

using Goals = std::map<Stream*, size_t>;

void add_goal(Goals& goals, Moment moment) {
    if (moment.passed()) return;
    size_t from = std::max(goals[moment.stream], moment.stream->done);
    goals[moment.stream] = std::max(from, moment.count);
    for (size_t i = from; i < moment.count; i++)
        for (Moment earlier : moment.stream->queue[i - moment.stream->done].after) add_goal(goals, earlier);
}

// Runs what a moment needs and no more, newest first: the legal order that is least like the program's.
void run_until(Moment moment) {
    Goals goals;
    add_goal(goals, moment);
    for (int open_device = -1;;) {
        Stream* chosen = nullptr;
        for (auto [stream, count] : goals) {
            if (stream->done >= count) continue;
            Operation& next = stream->queue.front();
            bool ready = true;
            for (Moment earlier : next.after) ready &= earlier.passed();
            if (ready && (!chosen || (world.schedule == RANDOM ? world.random() % 2 : next.age > chosen->queue.front().age)))
                chosen = stream;
        }
        if (!chosen) return set_access(open_device, PROT_NONE);
        if (auto& work = chosen->queue.front().work) {
            if (open_device != chosen->device) {
                set_access(open_device, PROT_NONE);
                set_access(open_device = chosen->device, PROT_READ | PROT_WRITE);
            }
            world.running_device = chosen->device;
            work();
        }
        chosen->queue.pop_front();
        chosen->done++;
    }
}

void run_everything() {
    for (Stream* stream : world.streams) run_until(stream->end());
}

int enqueue(Stream* stream, std::function<void()> work, std::vector<Moment> after = {}) {
    Stream* null = world.streams[stream->device];  // It orders with every blocking stream of its device.
    for (Stream* other : world.streams)
        if (other != stream && other->device == stream->device && !other->queue.empty() &&
            (stream == null || other == null) && !((stream->flags | other->flags) & NON_BLOCKING))
            after.push_back(other->end());
    stream->queue.push_back({after, work, work ? ++world.clock : SIZE_MAX});
    while (world.schedule == RANDOM && world.random() % 3 == 0) {
        Stream* lucky = world.streams[world.random() % world.streams.size()];
        if (!lucky->queue.empty()) run_until({lucky, lucky->done + 1});
    }
    return OK;
}

#include "capture.h"

size_t pinned_bytes(bool only_registered) {
    size_t total = 0;
    for (auto& [start, region] : world.regions)
        if (region.kind == PINNED && !(only_registered && region.owned)) total += region.size;
    return total;
}

void count_bus_bytes(size_t size) {
    world.counts["bus bytes"] += size;
    world.counts["bus bytes " + std::to_string(world.running_device)] += size;
}

// What the running kernel may use. Under Windows it sees registered memory only at its device's own address for it.
bool find_memory(Address address, Reachable* found) {
    for (auto& [start, region] : world.regions) {
        const Address seen_at = region.owned ? start : region.seen_at[world.running_device];
        if (address - seen_at < region.size) return *found = {seen_at, seen_at + region.size, region.kind == PINNED}, true;
    }
    return false;
}

int allocate(Address* result, size_t size, Memory kind) {
    if (int error = refuse_unsafe_call()) return error;
    if (!size) return *result = 0, OK;
    if (kind == PINNED && pinned_bytes(false) + size > world.most_pinned_bytes) return fail(OUT_OF_MEMORY);
    size_t length = whole_pages(size);  // A guard page follows.
    char* start = (char*)mmap(nullptr, length + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return fail(OUT_OF_MEMORY);
    mprotect(start, length, PROT_READ | PROT_WRITE);
    if (size <= 64 << 20) memset(start, 0xCD, size);
    if (kind == DEVICE) {
        mprotect(start, length, PROT_NONE);
        world.used[current_device()] += size;
    }
    world.regions[*result = Address(start)] = {size, kind, current_device(), true};
    return OK;
}

// Nothing is run first. A real driver happens to wait here, but does not promise it for every call.
int release(Address address, Memory kind, bool owned) {
    if (int error = refuse_unsafe_call()) return error;
    auto found = world.regions.find(address);
    if (found == world.regions.end() || found->second.kind != kind || found->second.owned != owned)
        return owned ? (address ? fail(INVALID_VALUE) : OK) : fail(NOT_REGISTERED);
    if (kind == DEVICE) world.used[found->second.device] -= found->second.size;
    if (owned) munmap((void*)address, whole_pages(found->second.size) + PAGE);
    for (Address seen_at : found->second.seen_at)
        if (seen_at && seen_at != address) munmap((void*)seen_at, found->second.size);
    world.regions.erase(found);
    return OK;
}

}  // namespace

#define API extern "C" __attribute__((visibility("default")))
#define ONLY_LOCKED std::lock_guard lock(world.mutex)
#define LOCKED ONLY_LOCKED; count_call(__func__)
#define WITH_STREAM(handle) Stream* stream = stream_of(handle); if (!stream) return fail(INVALID_HANDLE)
#define UNSAFE_IN_A_CAPTURE if (int error = refuse_unsafe_call()) return error
#define WITH_EVENT(handle) if (!world.events.count(handle)) return fail(INVALID_HANDLE); Event& event = world.events[handle]

// Controls for the tests.

API void standin_schedule(int schedule, int seed) {
    ONLY_LOCKED;
    run_everything();
    world.schedule = Schedule(schedule);
    world.random.seed(seed);
}
API void standin_refuse_pinning_after(int count) { world.registrations_left = count; }
API void standin_pin_at_most(size_t more_bytes) {
    ONLY_LOCKED;
    world.most_pinned_bytes = more_bytes == SIZE_MAX ? SIZE_MAX : pinned_bytes(false) + more_bytes;
}
// Memory that is registered from now on gets another address on each device. It must be a shared mapping.
API void standin_be_like_windows(int on) { world.is_like_windows = on; }
API void standin_check_races(int on) { world.checks_races = on; }
API int standin_load_twins(const char* path) { return !(world.twins = dlopen(path, RTLD_NOW)); }
API size_t standin_count(const char* name) { ONLY_LOCKED; return world.counts[name]; }
API size_t standin_registered_bytes() { ONLY_LOCKED; return pinned_bytes(true); }
API int standin_peek_error() { return last_error; }
API int standin_unsupported() { return UNSUPPORTED; }

// Devices and errors.

API const char* cudaGetErrorName(int error) {
    static const std::map<int, const char*> names{
        {INVALID_VALUE, "cudaErrorInvalidValue"}, {OUT_OF_MEMORY, "cudaErrorMemoryAllocation"},
        {INVALID_DEVICE, "cudaErrorInvalidDevice"}, {INVALID_HANDLE, "cudaErrorInvalidResourceHandle"},
        {NOT_FOUND, "no CPU twin"}, {UNSUPPORTED, "not in the stand-in"}, {ILLEGAL_STATE, "cudaErrorIllegalState"},
        {CAPTURE_UNSUPPORTED, "cudaErrorStreamCaptureUnsupported"}, {CAPTURE_MERGE, "cudaErrorStreamCaptureMerge"},
        {CAPTURE_INVALIDATED, "cudaErrorStreamCaptureInvalidated"}, {CAPTURED_EVENT, "cudaErrorCapturedEvent"},
        {CAPTURE_UNMATCHED, "cudaErrorStreamCaptureUnmatched"}, {CAPTURE_UNJOINED, "cudaErrorStreamCaptureUnjoined"},
        {CAPTURE_ISOLATION, "cudaErrorStreamCaptureIsolation"}, {CAPTURE_IMPLICIT, "cudaErrorStreamCaptureImplicit"},
        {CAPTURE_WRONG_THREAD, "cudaErrorStreamCaptureWrongThread"},
    };
    return names.count(error) ? names.at(error) : "cudaErrorUnknown";
}
API const char* cudaGetErrorString(int) { return "(stand-in)"; }
API int cudaGetLastError() { int error = last_error; last_error = OK; return error; }
API int cudaDriverGetVersion(int* version) { return *version = 12090, OK; }
API int cudaRuntimeGetVersion(int* version) { return *version = 12090, OK; }
API int cudaGetDeviceCount(int* count) { return *count = DEVICES, OK; }
API int cudaGetDevice(int* device) { return *device = current_device(), OK; }
API int cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return fail(INVALID_DEVICE);
    set_device = device, context = FIRST_CONTEXT + device;
    LOCKED;
    return OK;
}
API int cudaDeviceGetAttribute(int* value, int attribute, int) {
    // Threads per block, warp size, multiprocessors, copy engines, unified addressing, and sm_86: an RTX 3090.
    static const std::map<int, int> values{{1, 1024}, {10, 32}, {16, 82}, {40, 2}, {41, 1}, {75, 8}, {76, 6}};
    return *value = values.count(attribute) ? values.at(attribute) : 0, OK;
}
API int cudaGetDeviceProperties(char* name, int) { return strcpy(name, "CUDA stand-in"), OK; }
API int cudaGetDeviceProperties_v2(char* name, int device) { return cudaGetDeviceProperties(name, device); }
API int cudaDeviceSynchronize() {
    LOCKED;
    for (Stream* stream : world.streams)
        if (stream->capture && stream->device == current_device()) return ruin(stream->capture, CAPTURE_UNSUPPORTED);
    run_everything();
    return OK;
}

// Memory.

API int cudaMemGetInfo(size_t* free, size_t* total) {
    LOCKED;
    *free = DEVICE_BYTES - world.used[current_device()], *total = DEVICE_BYTES;
    return OK;
}
API int cudaMalloc(Address* result, size_t size) {
    LOCKED;
    return world.used[current_device()] + size > DEVICE_BYTES ? fail(OUT_OF_MEMORY) : allocate(result, size, DEVICE);
}
API int cudaFree(Address address) { LOCKED; return release(address, DEVICE, true); }
API int cudaHostAlloc(Address* result, size_t size, unsigned) { LOCKED; return allocate(result, size, PINNED); }
API int cudaFreeHost(Address address) { LOCKED; return release(address, PINNED, true); }
API int cudaHostRegister(Address address, size_t size, unsigned) {
    LOCKED;
    UNSAFE_IN_A_CAPTURE;
    if (!address || !size) return fail(INVALID_VALUE);
    if (pinned_bytes(false) + size > world.most_pinned_bytes) return fail(OUT_OF_MEMORY);
    if (world.registrations_left >= 0 && !world.registrations_left--) return fail(OUT_OF_MEMORY);
    for (auto& [start, region] : world.regions)
        if (address < start + region.size && start < address + size) return fail(ALREADY_REGISTERED);
    Region& region = world.regions[address] = {size, PINNED, current_device(), false};
    for (Address& seen_at : region.seen_at) {
        // An old size of 0 maps the same pages a second time.
        seen_at = world.is_like_windows ? Address(mremap((void*)address, 0, size, MREMAP_MAYMOVE)) : address;
        if (seen_at == Address(MAP_FAILED)) abort();
    }
    return OK;
}
API int cudaHostUnregister(Address address) { LOCKED; return release(address, PINNED, false); }

struct PointerAttributes { int type, device; Address device_pointer, host_pointer; };
API int cudaPointerGetAttributes(PointerAttributes* result, Address address) {
    LOCKED;
    Region region = region_of(address, 1);
    *result = {region.kind, region.kind ? region.device : -2, region.kind ? address : 0, region.kind == DEVICE ? 0 : address};
    if (region.kind == PINNED && !region.owned)
        result->device_pointer = region.seen_at[current_device()] + (address - (--world.regions.upper_bound(address))->first);
    return OK;
}

API int cudaMemcpyAsync(Address to, Address from, size_t size, int direction, Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    if (!size) return OK;
    Memory target = region_of(to, size).kind, source = region_of(from, size).kind;
    if (target == OVERRUN || source == OVERRUN || (direction != COPY_DEFAULT && direction != (source == DEVICE) * 2 + (target == DEVICE)))
        return fail(INVALID_VALUE);
    std::string staged = source == PAGEABLE ? std::string((char*)from, size) : "";  // Read before the call returns.
    world.counts["pageable copies"] += source == PAGEABLE || target == PAGEABLE;
    if (stream->capture && (source == PAGEABLE || target == PAGEABLE)) return ruin(stream->capture, CAPTURE_UNSUPPORTED);
    const int error = submit(stream, [=] {
        if ((source == DEVICE) != (target == DEVICE)) count_bus_bytes(size);
        if (region_of(to, size).kind != target || (source != PAGEABLE && region_of(from, size).kind != source)) abort();
        memcpy((void*)to, source == PAGEABLE ? staged.data() : (char*)from, size);
    });
    if (target == PAGEABLE || (target != DEVICE && source != DEVICE)) run_until(stream->end());
    return error;
}
API int cudaMemcpy2DAsync(Address to, size_t to_pitch, Address from, size_t from_pitch, size_t width, size_t height,
                          int direction, Handle handle) {
    LOCKED;
    if (width > to_pitch || width > from_pitch || region_of(to, (height - 1) * to_pitch + width).kind == OVERRUN ||
        region_of(from, (height - 1) * from_pitch + width).kind == OVERRUN)
        return fail(INVALID_VALUE);
    for (size_t row = 0; row < height; row++, world.counts["cudaMemcpyAsync"]--)
        if (int error = cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, direction, handle)) return error;
    return OK;
}
API int cudaMemcpy(Address to, Address from, size_t size, int direction) {
    LOCKED;
    int result = cudaMemcpyAsync(to, from, size, direction, 0);
    if (region_of(to, size).kind != DEVICE || region_of(from, size).kind == PINNED) run_until(stream_of(0)->end());
    return result;
}
API int cudaMemsetAsync(Address address, int value, size_t size, Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    if (region_of(address, size).kind != DEVICE) return fail(INVALID_VALUE);
    return submit(stream, [=] { memset((void*)address, value, size); });
}

// Streams and events.

API int cudaStreamCreateWithPriority(Handle* handle, unsigned flags, int) {
    LOCKED;
    world.streams.push_back(world.stream_handles[*handle = world.next_handle += 16] = new Stream{current_device(), flags});
    return OK;
}
API int cudaStreamCreateWithFlags(Handle* handle, unsigned flags) { return cudaStreamCreateWithPriority(handle, flags, 0); }
API int cudaStreamCreate(Handle* handle) { return cudaStreamCreateWithPriority(handle, 0, 0); }
API int cudaStreamDestroy(Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    if (stream->queue.empty()) std::erase(world.streams, stream);  // The object stays, for events that name it.
    world.stream_handles.erase(handle);
    return OK;
}
API int cudaStreamGetFlags(Handle handle, unsigned* flags) { LOCKED; WITH_STREAM(handle); return *flags = stream->flags, OK; }
API int cudaStreamIsCapturing(Handle handle, int* capturing) {
    LOCKED;
    world.counts["calls"]--;  // It makes a context like any other, but is harmless during a capture.
    WITH_STREAM(handle);
    return *capturing = !stream->capture ? 0 : stream->capture->is_ruined ? 2 : 1, OK;
}
API int cudaStreamSynchronize(Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    if (stream->capture) return ruin(stream->capture, CAPTURE_UNSUPPORTED);
    UNSAFE_IN_A_CAPTURE;
    if (int error = submit(stream, nullptr)) return error;
    run_until(stream->end());
    return OK;
}
API int cudaStreamWaitEvent(Handle handle, Handle event_handle, unsigned) {
    LOCKED;
    WITH_STREAM(handle);
    WITH_EVENT(event_handle);
    if (int error = refuse_default_stream(stream)) return error;
    return stream->capture || event.capture ? wait_in_capture(stream, event) : enqueue(stream, nullptr, {event.moment});
}
API int cudaEventCreateWithFlags(Handle* handle, unsigned) {
    LOCKED;
    world.events[*handle = world.next_handle += 16] = {current_device(), {}};
    return OK;
}
API int cudaEventDestroy(Handle handle) { LOCKED; return world.events.erase(handle) ? OK : fail(INVALID_HANDLE); }
API int cudaEventRecord(Handle event_handle, Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    WITH_EVENT(event_handle);
    if (event.device != stream->device) return fail(INVALID_HANDLE);
    event = {event.device, {}, stream->capture, stream->captured};
    if (stream->capture) return OK;
    if (int error = submit(stream, nullptr)) return error;
    event.moment = stream->end();
    return OK;
}
// Asking runs nothing, so code that only polls never sees its work done.
API int cudaEventQuery(Handle handle) {
    LOCKED;
    WITH_EVENT(handle);
    if (event.capture) return ruin(event.capture, CAPTURED_EVENT);
    UNSAFE_IN_A_CAPTURE;
    return event.moment.passed() ? OK : NOT_READY;
}
API int cudaEventSynchronize(Handle handle) {
    LOCKED;
    WITH_EVENT(handle);
    if (event.capture) return ruin(event.capture, CAPTURED_EVENT);
    UNSAFE_IN_A_CAPTURE;
    run_until(event.moment);
    return OK;
}

// Graphs.

API int cudaStreamBeginCapture(Handle handle, int mode) { LOCKED; WITH_STREAM(handle); return begin_capture(stream, mode); }
API int cudaStreamEndCapture(Handle handle, Graph** graph) { LOCKED; WITH_STREAM(handle); return end_capture(stream, graph); }
API int cudaGraphInstantiate(Graph** executable, Graph* graph) { LOCKED; return *executable = new Graph(*graph), OK; }
API int cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph) { return cudaGraphInstantiate(executable, graph); }
API int cudaGraphDestroy(Graph* graph) { delete graph; return OK; }
API int cudaGraphExecDestroy(Graph* executable) { return cudaGraphDestroy(executable); }
API int cudaGraphLaunch(Graph* executable, Handle handle) {
    LOCKED;
    WITH_STREAM(handle);
    return submit(stream, [graph = *executable] { replay(graph); });
}

// The driver takes NVRTC's real cubin, and runs the kernel's twin.

API int cuGetErrorName(int error, const char** text) { return *text = cudaGetErrorName(error), OK; }
API int cuGetErrorString(int error, const char** text) { return *text = cudaGetErrorString(error), OK; }
API int cuCtxGetCurrent(Handle* result) { return *result = context, OK; }
API int cuCtxSetCurrent(Handle chosen) { return context = chosen, OK; }
API int cuModuleLoadData(Handle* module, const char* image) { return *module = 8, memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : OK; }
API int cuModuleUnload(Handle) { return OK; }
API int cuModuleGetFunction(void** function, Handle, const char* name) {
    return (*function = dlsym(world.twins, (std::string("twin_") + name).c_str())) ? OK : NOT_FOUND;
}
API int cuLaunchKernel(Twin* twin, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                       unsigned block_z, unsigned, Handle handle, char** parameters, void**) {
    LOCKED;
    WITH_STREAM(handle);
    if (stream->device != current_device()) return INVALID_HANDLE;
    if (!grid_x || !grid_y || grid_x >> 31 || grid_y > 65535 || !block_x || block_x > 1024 || grid_z * block_y * block_z != 1)
        return INVALID_VALUE;
    std::vector<std::string> arguments;
    for (int i = 0; i < twin->argument_count; i++) arguments.emplace_back(parameters[i], twin->argument_sizes[i]);
    return submit(stream, [=]() mutable {
        std::vector<void*> pointers;
        for (auto& argument : arguments) pointers.push_back(argument.data());
        count_bus_bytes(twin->run({grid_x, grid_y, block_x, pointers.data(), find_memory, world.checks_races}));
    });
}
