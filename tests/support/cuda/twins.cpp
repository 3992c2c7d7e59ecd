// The product's kernels, compiled for the CPU: one thread after another, from the last to the first.
// `__shared__` and barriers are left undefined, because this could not run them.
// The compiler reports each load and store to accesses.cpp.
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

// Only the tests launch this one, to see the check for races fail. Each thread moves a word to another's place.
extern "C" __global__ void move_words(int64_t* words, int64_t from_step, int64_t to_step, int64_t to_offset) {
    words[threadIdx.x * to_step + to_offset] = words[threadIdx.x * from_step];
}

#define UNCHECKED __attribute__((no_sanitize("address", "kernel-address")))

// From accesses.cpp.
extern uint32_t thread_number;
void begin_launch(const Launch& launch);
size_t end_launch();

template <auto kernel>
struct TwinOf;

template <class... Arguments, void (*kernel)(Arguments...)>
struct TwinOf<kernel> {
    static constexpr size_t sizes[]{sizeof(Arguments)...};

    template <size_t... I>
    UNCHECKED static void call(void** arguments, std::index_sequence<I...>) {
        kernel(*static_cast<Arguments*>(arguments[I])...);
    }

    UNCHECKED static size_t run(const Launch& launch) {
        begin_launch(launch);
        gridDim = {launch.grid_x, launch.grid_y}, blockDim = {launch.block_x, 1};
        for (blockIdx.y = gridDim.y; blockIdx.y--;)
            for (blockIdx.x = gridDim.x; blockIdx.x--;)
                for (threadIdx.x = blockDim.x; threadIdx.x--; thread_number++)
                    call(launch.arguments, std::index_sequence_for<Arguments...>{});
        return end_launch();
    }

    static constexpr Twin twin{sizeof...(Arguments), sizes, run};
};

extern "C" {
Twin twin_move_words = TwinOf<move_words>::twin;
Twin twin_move_blocks = TwinOf<move_blocks>::twin;
Twin twin_move_rows = TwinOf<move_rows>::twin;
Twin twin_sum_kibs = TwinOf<sum_kibs>::twin;
Twin twin_take_turn = TwinOf<take_turn>::twin;
Twin twin_merge_lanes = TwinOf<merge_lanes>::twin;
}
