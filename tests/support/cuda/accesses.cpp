// Hears of each load and store of the kernels in twins.cpp. One that a GPU could not make ends the process, and so
// does a race between two threads of a launch.
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "races.h"
#include "twin_abi.h"

extern "C" char __ehdr_start, _end;  // This library's own image, which has the kernels' constants.

uint32_t thread_number;

namespace {

FindMemory find_memory;
std::unique_ptr<RaceLog> race_log;
size_t bus_bytes;
Reachable known[256];  // The memory that this launch was last seen to use, by a few bits of the address.

inline void check(uintptr_t address, size_t size, bool is_store) {
    Reachable& memory = known[(address >> 16 ^ address >> 24) % 256];
    if (address < memory.start || address + size > memory.end) {
        const bool is_on_the_stack = address - uintptr_t(__builtin_frame_address(0)) < 1 << 16;
        if (is_on_the_stack || (address >= uintptr_t(&__ehdr_start) && address < uintptr_t(&_end))) return;
        if (!find_memory(address, &memory) || address + size > memory.end) {
            fprintf(stderr, "a kernel touched %zu bytes at %#zx, which its device cannot reach\n", size, address);
            abort();
        }
    }
    if (memory.is_across_the_bus) bus_bytes += size;
    if (race_log) race_log->note(address, size, is_store, thread_number);
}

}  // namespace

void begin_launch(const Launch& launch) {
    find_memory = launch.find_memory;
    thread_number = bus_bytes = 0;
    for (Reachable& memory : known) memory = {};
    if (launch.checks_races) race_log = std::make_unique<RaceLog>();
}

size_t end_launch() {
    if (uintptr_t address = race_log ? race_log->find_race() : 0) {
        fprintf(stderr, "two threads of one launch race at %#zx\n", address);
        abort();
    }
    race_log.reset();
    return bus_bytes;
}

#define CHECKS(size) \
    void __asan_load##size##_noabort(uintptr_t address) { check(address, size, false); } \
    void __asan_store##size##_noabort(uintptr_t address) { check(address, size, true); }
extern "C" {
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t address, size_t size) { check(address, size, false); }
void __asan_storeN_noabort(uintptr_t address, size_t size) { check(address, size, true); }
void __asan_handle_no_return() {}
}
