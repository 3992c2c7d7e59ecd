// How the stand-in runtime calls a kernel that was compiled for the CPU.
#pragma once
#include <cstddef>
#include <cstdint>

// An allocation, or a range of pinned RAM, that the running kernel may use.
struct Reachable {
    uintptr_t start, end;
    bool is_across_the_bus;
};

// Finds the memory that an address is in. Returns false if the running kernel could not use that address.
using FindMemory = bool (*)(uintptr_t address, Reachable* found);

struct Launch {
    unsigned grid_x, grid_y, block_x;
    void** arguments;
    FindMemory find_memory;
    bool checks_races;
};

struct Twin {
    int argument_count;
    const size_t* argument_sizes;
    size_t (*run)(const Launch& launch);  // Returns the bytes that the kernel loaded from RAM or stored there.
};
