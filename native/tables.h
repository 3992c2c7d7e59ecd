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

// An array as runs of contiguous bytes, outermost dimension first. Address 0 means "somebody else moves this one".
struct View {
    int64_t address, run_bytes, dims, extents[MAX_DIMS], strides[MAX_DIMS];
};

// `size` bytes at `offset` in a block are the view's bytes, in C order, from `start` past the origin's row.
struct Piece {
    int64_t view, offset, size, start, row_bytes, every;

    ON_DEVICE int64_t start_at(int64_t origin) const { return start + origin / every * row_bytes; }
};
