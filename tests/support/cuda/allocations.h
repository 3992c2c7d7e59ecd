// Allocates device memory and pinned memory, and tells a running kernel which of it is within its reach.
#pragma once
#include <sys/mman.h>

#include <cstring>

#include "capture.h"
#include "twin_abi.h"

namespace {

size_t pinned_bytes(bool only_registered) {
    size_t total = 0;
    for (auto& [start, region] : world.regions)
        if (region.kind == PINNED && !(only_registered && region.owned)) total += region.size;
    return total;
}

// The cudaMemcpyKind of a copy.
int direction_of(Memory source, Memory target) {
    enum { HOST_TO_HOST, HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE };
    if (source == DEVICE) return target == DEVICE ? DEVICE_TO_DEVICE : DEVICE_TO_HOST;
    return target == DEVICE ? HOST_TO_DEVICE : HOST_TO_HOST;
}

void count_bus_bytes(size_t size) {
    world.counts["bus bytes"] += size;
    world.counts["bus bytes " + std::to_string(world.running_device)] += size;
}

// What the running kernel may use. Under Windows it sees registered memory only at its device's own address for it.
bool find_memory(Address address, Reachable* found) {
    for (auto& [start, region] : world.regions) {
        const Address seen_at = region.owned ? start : region.seen_at[world.running_device];
        if (address - seen_at < region.size) {
            *found = {seen_at, seen_at + region.size, region.kind == PINNED};
            return true;
        }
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
    if (found == world.regions.end() || found->second.kind != kind || found->second.owned != owned) {
        if (!owned) return fail(NOT_REGISTERED);
        return address ? fail(INVALID_VALUE) : OK;  // Freeing null is allowed.
    }
    if (kind == DEVICE) world.used[found->second.device] -= found->second.size;
    if (owned) munmap((void*)address, whole_pages(found->second.size) + PAGE);
    for (Address seen_at : found->second.seen_at)
        if (seen_at && seen_at != address) munmap((void*)seen_at, found->second.size);
    world.regions.erase(found);
    return OK;
}

}  // namespace
