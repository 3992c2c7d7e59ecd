// What the native core and the kernels both read. Every field is 64 bits wide, so Python fills a table in as a flat
// array of integers. strata_tiers/transfer/views.py and jobs.py describe the same fields.
#ifdef __CUDACC_RTC__  // NVRTC has no standard library.
typedef long long int64_t;
typedef unsigned long long uint64_t;
#define ON_DEVICE __device__
#else
#include <cstdint>
#define ON_DEVICE
#endif

constexpr int MAX_DIMS = 6;

// One of the engine's arrays, as runs of contiguous bytes.
struct View {
    int64_t address;  // 0 if the array is on another device, or was not given. Its pieces are then skipped.
    int64_t run_bytes;
    int64_t dims;                                  // How many outer dimensions are in use.
    int64_t extents[MAX_DIMS], strides[MAX_DIMS];  // Outermost first. Strides are in bytes, and unused ones are 0.
};

// A stretch of a block whose bytes belong to one of the engine's arrays.
struct Piece {
    int64_t view;          // The number of that array.
    int64_t offset, size;  // In the block.
    int64_t start;         // Among the array's bytes in C order, counted from the row of the block's origin token.
    int64_t row_bytes;
    int64_t every;  // The array has one row for this many tokens.

    // The byte of the array at which the piece begins, in a block with this origin.
    ON_DEVICE int64_t start_at(int64_t origin) const { return start + origin / every * row_bytes; }
};
