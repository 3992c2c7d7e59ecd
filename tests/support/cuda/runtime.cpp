// A stand-in for the CUDA runtime, and the few driver calls that cupy makes, with two devices.
//
// Queued work runs as late as the stream rules allow (LAZY), or at random moments (RANDOM), so a missing wait gives
// wrong bytes. Device memory faults when the host touches it. Kernels run as their CPU twins (twins.cpp).
// It shows the order of operations. It says nothing of speed.
//
// This file has the functions that cupy and the tests call. Behind them are world.h, scheduler.h, capture.h and
// allocations.h, each of which builds on the one before.
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "allocations.h"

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
    if (world.registrations_left >= 0 && world.registrations_left-- == 0) return fail(OUT_OF_MEMORY);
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
    if (target == OVERRUN || source == OVERRUN) return fail(INVALID_VALUE);
    if (direction != COPY_DEFAULT && direction != direction_of(source, target)) return fail(INVALID_VALUE);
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
    for (size_t row = 0; row < height; row++) {
        if (int error = cudaMemcpyAsync(to + row * to_pitch, from + row * from_pitch, width, direction, handle)) return error;
        world.counts["cudaMemcpyAsync"]--;  // The program made one call, not one for each row.
    }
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
    enum { NONE, ACTIVE, INVALIDATED };
    if (!stream->capture) *capturing = NONE;
    else *capturing = stream->capture->is_ruined ? INVALIDATED : ACTIVE;
    return OK;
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
