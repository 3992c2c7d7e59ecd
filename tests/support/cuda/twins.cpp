// The product's kernels, compiled for the CPU: one thread after another, from the last to the first.
// `__shared__` and barriers are left undefined, because this could not run them.
// The compiler reports each load and store here, and one that a GPU could not make ends the process.
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "twin_abi.h"

#define __global__
#define __device__
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;

#include "tables.h"
#include "xxh3.h"
#include "kernels.cu"
#include "digest.cu"

#define UNCHECKED __attribute__((no_sanitize("address", "kernel-address")))

extern "C" char __ehdr_start, _end;  // This library's own image.
extern "C" {
Bounds twin_bounds;
}

// The memory that this launch was last seen to use, by a few bits of the address.
static struct { uintptr_t start, end; } known[256];

UNCHECKED static inline void check(uintptr_t address, size_t size) {
    auto& near = known[(address >> 16 ^ address >> 24) % 256];
    if (address >= near.start && address + size <= near.end) return;
    const uintptr_t frame = uintptr_t(__builtin_frame_address(0));
    if (address - frame < 1 << 16 || (address >= uintptr_t(&__ehdr_start) && address < uintptr_t(&_end))) return;
    if (twin_bounds(address, &near.start, &near.end) && address + size <= near.end) return;
    fprintf(stderr, "a kernel touched %zu bytes at %#zx, which are neither on a device nor pinned\n", size, address);
    abort();
}

#define CHECKS(size) \
    UNCHECKED void __asan_load##size##_noabort(uintptr_t address) { check(address, size); } \
    UNCHECKED void __asan_store##size##_noabort(uintptr_t address) { check(address, size); }
extern "C" {
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
UNCHECKED void __asan_loadN_noabort(uintptr_t address, size_t size) { check(address, size); }
UNCHECKED void __asan_storeN_noabort(uintptr_t address, size_t size) { check(address, size); }
void __asan_handle_no_return() {}
}

template <auto kernel>
struct TwinOf;

template <class... Arguments, void (*kernel)(Arguments...)>
struct TwinOf<kernel> {
    static constexpr size_t sizes[]{sizeof(Arguments)...};

    template <size_t... I>
    UNCHECKED static void call(void** arguments, std::index_sequence<I...>) {
        kernel(*static_cast<Arguments*>(arguments[I])...);
    }

    UNCHECKED static void run(unsigned grid_x, unsigned grid_y, unsigned block_x, void** arguments) {
        for (auto& range : known) range = {};
        gridDim = {grid_x, grid_y}, blockDim = {block_x, 1};
        for (blockIdx.y = grid_y; blockIdx.y--;)
            for (blockIdx.x = grid_x; blockIdx.x--;)
                for (threadIdx.x = block_x; threadIdx.x--;) call(arguments, std::index_sequence_for<Arguments...>{});
    }

    static constexpr Twin twin{sizeof...(Arguments), sizes, run};
};

extern "C" {
Twin twin_move_blocks = TwinOf<move_blocks>::twin;
Twin twin_move_rows = TwinOf<move_rows>::twin;
Twin twin_sum_kibs = TwinOf<sum_kibs>::twin;
Twin twin_chain_kibs = TwinOf<chain_kibs>::twin;
Twin twin_merge_lanes = TwinOf<merge_lanes>::twin;
}
