// How the stand-in runtime calls a kernel that was compiled for the CPU.
#pragma once
#include <cstddef>
#include <cstdint>

// Finds the allocation or registration that an address is in. Returns false for pageable memory.
using Bounds = bool (*)(uintptr_t address, uintptr_t* start, uintptr_t* end);

struct Twin {
    int argument_count;
    const size_t* argument_sizes;
    void (*run)(unsigned grid_x, unsigned grid_y, unsigned block_x, void** arguments);
};
