// The product's kernels, compiled for the CPU: one thread after another, from the last to the first.
// `__shared__` and barriers are left undefined, because this could not run them.
#include <utility>

#include "twin_abi.h"

#define __global__
#define __device__
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;

#include "kernels.cu"

template <auto kernel>
struct TwinOf;

template <class... Arguments, void (*kernel)(Arguments...)>
struct TwinOf<kernel> {
    static constexpr size_t sizes[]{sizeof(Arguments)...};

    template <size_t... I>
    static void call(void** arguments, std::index_sequence<I...>) {
        kernel(*static_cast<Arguments*>(arguments[I])...);
    }

    static void run(unsigned grid_x, unsigned grid_y, unsigned block_x, void** arguments) {
        gridDim = {grid_x, grid_y}, blockDim = {block_x, 1};
        for (blockIdx.y = grid_y; blockIdx.y--;)
            for (blockIdx.x = grid_x; blockIdx.x--;)
                for (threadIdx.x = block_x; threadIdx.x--;) call(arguments, std::index_sequence_for<Arguments...>{});
    }

    static constexpr Twin twin{sizeof...(Arguments), sizes, run};
};

extern "C" {
Twin twin_move_pieces = TwinOf<move_pieces>::twin;
Twin twin_collect_spans = TwinOf<collect_spans>::twin;
}
