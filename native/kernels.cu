// Copies between blocks and strided arrays, driven by tables in device memory. NVRTC compiles tables.h, xxh3.h, this
// file and digest.cu as one text, on first use. Threads never cooperate, so the tests can run the same code on a CPU.

constexpr int LOADS_IN_FLIGHT = 4;  // A load from pinned RAM takes microseconds, so one at a time leaves the bus idle.

// A window of blocks, as one table: this header, then the views, the pieces and the blocks.
struct Window {
    struct Block {
        int64_t address, first_piece, piece_count, origin;
    };
    int64_t view_count, piece_count, block_count;

    __device__ const View* views() const { return (const View*)(this + 1); }
    __device__ const Piece* pieces() const { return (const Piece*)(views() + view_count); }
    __device__ const Block* blocks() const { return (const Block*)(pieces() + piece_count); }
};

// One part of a live sequence in one read or append. strata_tiers/transfer/rows.py says what the fields mean.
struct Rows {
    View view;
    int64_t first, count, filled;
    int64_t table, entry_blocks, block_bytes, offset, row_bytes, entry_rows;
    int64_t ring, ring_rows, resident_from, resident_to, keep_from;
    int64_t ahead, ahead_from, ahead_to;
    int64_t from_byte, to_byte, bounce, receipt;
};

// In a block table, this marks a block that is in RAM but not pinned. The host passes its rows through `bounce`.
constexpr int64_t PAGEABLE = 1;

// The address of a view's byte, counted in C order.
__device__ inline int64_t address_in(const View& view, uint64_t at) {
    uint64_t rest = at / uint64_t(view.run_bytes);
    int64_t address = view.address + int64_t(at - rest * view.run_bytes);
#pragma unroll
    for (int dim = MAX_DIMS - 1; dim > 0; dim--) {  // Unrolled, so that a view can live in registers.
        if (dim >= view.dims) continue;
        const uint64_t outer = rest / uint64_t(view.extents[dim]);
        address += int64_t(rest - outer * view.extents[dim]) * view.strides[dim];
        rest = outer;
    }
    return address + int64_t(rest) * view.strides[0];
}

// A power of two that divides this also divides every run's address and length. Unused strides are 0.
__device__ inline int64_t alignment_of(const View& view) {
    int64_t bits = view.address | view.run_bytes;
#pragma unroll
    for (int dim = 0; dim < MAX_DIMS; dim++) bits |= view.strides[dim];
    return bits;
}

// Where one word goes. From 0 come zeros, and nothing is stored to 0.
struct Route {
    int64_t from, to, also_to;
};

template <class Word, class Router>
__device__ inline void copy_words(const Router& route_of, int64_t size, int64_t thread, int64_t threads) {
    const int64_t step = threads * int64_t(sizeof(Word));
    for (int64_t at = thread * int64_t(sizeof(Word)); at < size; at += LOADS_IN_FLIGHT * step) {
        Route routes[LOADS_IN_FLIGHT];
        Word words[LOADS_IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) routes[i] = at + i * step < size ? route_of(at + i * step) : Route{};
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) words[i] = routes[i].from ? *(const Word*)routes[i].from : Word{};
#pragma unroll
        for (int i = 0; i < LOADS_IN_FLIGHT; i++) {
            if (routes[i].to) *(Word*)routes[i].to = words[i];
            if (routes[i].also_to) *(Word*)routes[i].also_to = words[i];
        }
    }
}

// Uses the widest word that divides `alignment`.
template <class Router>
__device__ inline void copy_bytes(const Router& route_of, int64_t size, int64_t alignment, int64_t thread, int64_t threads) {
    if (alignment % 16 == 0) copy_words<uint4>(route_of, size, thread, threads);
    else if (alignment % 4 == 0) copy_words<unsigned>(route_of, size, thread, threads);
    else copy_words<unsigned char>(route_of, size, thread, threads);
}

// A window's blocks, in VRAM or pinned RAM, to or from the arrays. A thread block takes a tile of a piece at a time.
extern "C" __global__ void move_blocks(const Window* window, int64_t most_pieces, int64_t most_tiles, int64_t tile_bytes,
                                       int64_t gather) {
    for (int64_t item = blockIdx.x; item < window->block_count * most_pieces * most_tiles; item += gridDim.x) {
        const Window::Block block = window->blocks()[item / most_tiles / most_pieces];
        const int64_t index = item / most_tiles % most_pieces, skipped = item % most_tiles * tile_bytes;
        if (index >= block.piece_count) continue;
        const Piece piece = window->pieces()[block.first_piece + index];
        if (skipped >= piece.size || piece.view >= window->view_count) continue;
        const View view = window->views()[piece.view];
        if (!view.address) continue;

        const int64_t start = piece.start_at(block.origin) + skipped, flat = block.address + piece.offset + skipped;
        const int64_t size = piece.size - skipped < tile_bytes ? piece.size - skipped : tile_bytes;
        const auto route_of = [&](int64_t at) {
            const int64_t strided = address_in(view, start + at);
            return gather ? Route{strided, flat + at, 0} : Route{flat + at, strided, 0};
        };
        copy_bytes(route_of, size, alignment_of(view) | start | flat | size, threadIdx.x, blockDim.x);
    }
}

// Where a kernel finds a row's byte in RAM, or 0 if its block is on disk. `at` is that byte's place in the array.
__device__ inline int64_t address_in_ram(const Rows& rows, unsigned row, int64_t within, int64_t at) {
    const unsigned entry = row / unsigned(rows.entry_rows);
    const uint64_t offset = rows.offset + (row - entry * rows.entry_rows) * rows.row_bytes + within;
    const uint64_t block = offset / uint64_t(rows.block_bytes);
    const int64_t address = ((const int64_t*)rows.table)[entry * rows.entry_blocks + block];
    if (address == PAGEABLE) return rows.bounce + (at - rows.from_byte);
    return address ? address + int64_t(offset - block * rows.block_bytes) : 0;
}

// Reads or appends rows of a live sequence. blockIdx.y picks the part. If there are `numbers`, of 4 or 8 bytes each
// and `number_stride` apart, they say which rows are read.
extern "C" __global__ void move_rows(const Rows* parts, int64_t numbers, int64_t number_bytes, int64_t number_stride,
                                     int64_t append) {
    const Rows rows = parts[blockIdx.y];
    const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, threads = int64_t(gridDim.x) * blockDim.x;
    if (rows.receipt && thread == threads - 1) {  // The last thread is the least likely to have rows to move.
        int64_t& rows_written = *(int64_t*)rows.receipt;
        if (rows_written == rows.first) rows_written = rows.filled;
    }
    const auto route_of = [&](int64_t in_window) {
        const int64_t at = rows.from_byte + in_window;
        const int64_t index = uint64_t(at) / uint64_t(rows.row_bytes), within = at - index * rows.row_bytes;
        const int64_t array = address_in(rows.view, at), number = numbers + index * number_stride;
        const int64_t row = !numbers ? rows.first + index : number_bytes == 4 ? *(const int*)number : *(const int64_t*)number;
        if (row < 0 || row >= rows.filled) return Route{0, array, 0};

        const bool resident = row >= rows.resident_from && row < rows.resident_to;
        const int64_t in_ring = resident || row >= rows.keep_from
            ? rows.ring + unsigned(row) % unsigned(rows.ring_rows) * rows.row_bytes + within : 0;
        if (append) return Route{array, address_in_ram(rows, row, within, at), in_ring};
        if (resident) return Route{in_ring, array, 0};
        if (row >= rows.ahead_from && row < rows.ahead_to)
            return Route{rows.ahead + (row - rows.ahead_from) * rows.row_bytes + within, array, in_ring};
        const int64_t in_ram = address_in_ram(rows, row, within, at);
        return in_ram ? Route{in_ram, array, in_ring} : Route{};  // The host sees to a block that is on disk.
    };
    const int64_t all_bytes = rows.count * rows.row_bytes, end = rows.to_byte < all_bytes ? rows.to_byte : all_bytes;
    const int64_t alignment =
        alignment_of(rows.view) | rows.offset | rows.row_bytes | rows.ring | rows.ahead | rows.from_byte | rows.bounce;
    copy_bytes(route_of, end - rows.from_byte, alignment, thread, threads);
}
