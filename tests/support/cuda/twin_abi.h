// How the stand-in runtime calls a kernel that was compiled for the CPU.
#pragma once
#include <cstddef>

struct Twin {
    int argument_count;
    const size_t* argument_sizes;
    void (*run)(unsigned grid_x, unsigned grid_y, unsigned block_x, void** arguments);
};
