// The kernels that copy between blocks and the engine's strided arrays. Tables in device memory drive them.
//
// NVRTC compiles tables.h, xxh3.h, this file and digest.cu as one text, on first use. Threads never cooperate, so the
// tests can run the same code on a CPU.

// A load from pinned RAM takes microseconds, so one at a time would leave the bus idle.
constexpr int LOADS_IN_FLIGHT = 4;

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
struct RowMove {
    View view;
    int64_t first, length, filled;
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

// Where one word goes. A `from` of 0 reads as zeros, and a target of 0 is skipped.
struct Route {
    int64_t from, to, also_to;
};

// This thread's share of a copy of `size` bytes. `route_of` gives the Route of the word at each offset.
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

// Copies with the widest word whose size divides `alignment`, which is all the addresses and sizes involved, ORed.
template <class Router>
__device__ inline void copy_bytes(const Router& route_of, int64_t size, int64_t alignment, int64_t thread, int64_t threads) {
    if (alignment % 16 == 0) copy_words<uint4>(route_of, size, thread, threads);
    else if (alignment % 4 == 0) copy_words<unsigned>(route_of, size, thread, threads);
    else copy_words<unsigned char>(route_of, size, thread, threads);
}

// Gathers or scatters a window's blocks, which are in VRAM or in pinned RAM.
//
// A thread block takes one item at a time, and an item is one tile of one piece of one block. Items are numbered as if
// every block had `most_pieces` pieces of `most_tiles` tiles. Those that do not exist are skipped.
extern "C" __global__ void move_blocks(const Window* window, int64_t most_pieces, int64_t most_tiles, int64_t tile_bytes,
                                       int64_t gather) {
    for (int64_t item = blockIdx.x; item < window->block_count * most_pieces * most_tiles; item += gridDim.x) {
        const Window::Block block = window->blocks()[item / most_tiles / most_pieces];
        const int64_t index = item / most_tiles % most_pieces;
        const int64_t skipped = item % most_tiles * tile_bytes;  // The piece's bytes before this tile.
        if (index >= block.piece_count) continue;
        const Piece piece = window->pieces()[block.first_piece + index];
        if (skipped >= piece.size || piece.view >= window->view_count) continue;
        const View view = window->views()[piece.view];
        if (!view.address) continue;

        const int64_t start = piece.start_at(block.origin) + skipped;  // Among the array's bytes.
        const int64_t flat = block.address + piece.offset + skipped;
        const int64_t size = piece.size - skipped < tile_bytes ? piece.size - skipped : tile_bytes;
        const auto route_of = [&](int64_t at) {
            const int64_t strided = address_in(view, start + at);
            return gather ? Route{strided, flat + at, 0} : Route{flat + at, strided, 0};
        };
        copy_bytes(route_of, size, alignment_of(view) | start | flat | size, threadIdx.x, blockDim.x);
    }
}

// The address of byte `within` of a row in RAM, or 0 if its block is on disk. `at` is that byte's place in the array.
__device__ inline int64_t address_in_ram(const RowMove& rows, unsigned row, int64_t within, int64_t at) {
    const unsigned entry = row / unsigned(rows.entry_rows);
    const uint64_t offset = rows.offset + (row - entry * rows.entry_rows) * rows.row_bytes + within;
    const uint64_t block = offset / uint64_t(rows.block_bytes);
    const int64_t address = ((const int64_t*)rows.table)[entry * rows.entry_blocks + block];
    if (address == PAGEABLE) return rows.bounce + (at - rows.from_byte);
    return address ? address + int64_t(offset - block * rows.block_bytes) : 0;
}

// Reads or appends rows of a live sequence. blockIdx.y picks the part. If there are `numbers`, of 4 or 8 bytes each
// and `number_stride` apart, they say which rows are read.
extern "C" __global__ void move_rows(const RowMove* parts, int64_t numbers, int64_t number_bytes, int64_t number_stride,
                                     int64_t append) {
    const RowMove rows = parts[blockIdx.y];
    const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t threads = int64_t(gridDim.x) * blockDim.x;
    // Sign a planned append's receipt: see planned.py. The last thread is the least likely to have rows to move.
    if (rows.receipt && thread == threads - 1) {
        int64_t& rows_written = *(int64_t*)rows.receipt;
        if (rows_written == rows.first) rows_written = rows.filled;
    }
    const auto route_of = [&](int64_t in_window) {
        const int64_t at = rows.from_byte + in_window;
        const int64_t index = uint64_t(at) / uint64_t(rows.row_bytes);  // The row of the array.
        const int64_t within = at - index * rows.row_bytes;
        const int64_t array = address_in(rows.view, at);
        const int64_t number = numbers + index * number_stride;  // The address of this row's number.
        int64_t row;                                             // The row of the sequence.
        if (!numbers) row = rows.first + index;
        else row = number_bytes == 4 ? *(const int*)number : *(const int64_t*)number;
        if (row < 0 || row >= rows.filled) return Route{0, array, 0};

        // The byte's address in the ring, if it is to be read from there or stored there.
        const bool resident = row >= rows.resident_from && row < rows.resident_to;
        const int64_t in_ring = resident || row >= rows.keep_from
            ? rows.ring + unsigned(row) % unsigned(rows.ring_rows) * rows.row_bytes + within : 0;
        if (append) return Route{array, address_in_ram(rows, row, within, at), in_ring};
        if (resident) return Route{in_ring, array, 0};
        if (row >= rows.ahead_from && row < rows.ahead_to)
            return Route{rows.ahead + (row - rows.ahead_from) * rows.row_bytes + within, array, in_ring};
        const int64_t in_ram = address_in_ram(rows, row, within, at);
        return in_ram ? Route{in_ram, array, in_ring} : Route{};  // The host fills in the rows that are on disk.
    };
    const int64_t all_bytes = rows.length * rows.row_bytes;
    const int64_t end = rows.to_byte < all_bytes ? rows.to_byte : all_bytes;
    const int64_t alignment =
        alignment_of(rows.view) | rows.offset | rows.row_bytes | rows.ring | rows.ahead | rows.from_byte | rows.bounce;
    copy_bytes(route_of, end - rows.from_byte, alignment, thread, threads);
}
