// Entries' digests, straight from the engine's arrays. Follows kernels.cu.
//
// Each "block" of the window is a whole entry here: its pieces cover it in order, and its address is not used.
// `sums` has eight words for each of `most_kibs` KiBs of each entry.

// Reads an entry's bytes where they lie in the arrays.
class EntryReader {
public:
    __device__ EntryReader(const Window* window, int64_t entry)
        : views(window->views()), block(window->blocks()[entry]), pieces(window->pieces() + block.first_piece) {}

    __device__ int64_t size() const { return pieces[block.piece_count - 1].offset + pieces[block.piece_count - 1].size; }

    __device__ uint64_t word(int64_t at) {
        const int64_t address = address_of(at);
        if (at + 8 <= end && address % 8 == 0) return *(const uint64_t*)address;
        uint64_t bytes = 0;
        for (int i = 0; i < 8; i++) bytes |= uint64_t(*(const unsigned char*)address_of(at + i)) << 8 * i;
        return bytes;
    }

private:
    const View* views;
    const Window::Block block;
    const Piece* pieces;
    int64_t begin = 0, end = 0, run = 0;  // The entry's bytes from `begin` to `end` are contiguous at `run`.

    __device__ int64_t address_of(int64_t at) {
        if (at < begin || at >= end) seek(at);
        return run + (at - begin);
    }

    __device__ void seek(int64_t at) {
        int low = 0;
        for (int high = int(block.piece_count); high - low > 1;) {
            const int middle = (low + high) / 2;
            if (pieces[middle].offset <= at) low = middle;
            else high = middle;
        }
        const Piece& piece = pieces[low];
        const View& view = views[piece.view];
        const uint64_t start = piece.start_at(block.origin) + (at - piece.offset);
        const int64_t run_end = at + view.run_bytes - int64_t(start % uint64_t(view.run_bytes));
        begin = at, run = address_in(view, start);
        end = run_end < piece.offset + piece.size ? run_end : piece.offset + piece.size;
    }
};

// A thread sums one pair of lanes over one KiB. blockIdx.y picks the entry.
extern "C" __global__ void sum_kibs(const Window* window, uint64_t* sums, int64_t most_kibs) {
    using namespace xxh3;
    EntryReader entry(window, blockIdx.y);
    const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, kib = thread / (LANES / 2), size = entry.size();
    const int lane = thread % (LANES / 2) * 2;
    if (kib * KIB >= size) return;

    uint64_t even = 0, odd = 0;
    for (int stripe = 0; stripe < STRIPES; stripe++) {
        const int64_t start = kib * KIB + stripe * STRIPE_BYTES;
        const bool is_last = start + STRIPE_BYTES >= size;
        const int64_t at = (is_last ? size - STRIPE_BYTES : start) + 8 * lane;
        const int key = (is_last ? LAST_STRIPE_KEY : 8 * stripe) + 8 * lane;
        const uint64_t first = entry.word(at), second = entry.word(at + 8);
        even += term(first, second, key_at(key)), odd += term(second, first, key_at(key + 8));
        if (is_last) break;
    }
    uint64_t* own = sums + (blockIdx.y * most_kibs + kib) * LANES + lane;
    own[0] = even, own[1] = odd;
}

// A thread takes one lane of one entry through all its KiBs, and leaves the result in place of the first KiB's sum.
extern "C" __global__ void chain_kibs(const Window* window, uint64_t* sums, int64_t most_kibs) {
    using namespace xxh3;
    const int64_t scrambles = (EntryReader(window, blockIdx.x).size() - 1) / KIB;
    uint64_t* own = sums + blockIdx.x * most_kibs * LANES + threadIdx.x;
    const uint64_t key = key_at(SCRAMBLE_KEY + 8 * threadIdx.x);
    uint64_t lane = FIRST_LANES[threadIdx.x];
#pragma unroll 32
    for (int64_t kib = 0; kib < scrambles; kib++) lane = scrambled(lane + own[kib * LANES], key);
    own[0] = lane + own[scrambles * LANES];
}

// A thread block of one thread merges one entry's lanes.
extern "C" __global__ void merge_lanes(const Window* window, const uint64_t* sums, int64_t most_kibs, unsigned char* digests) {
    const int64_t size = EntryReader(window, blockIdx.x).size();
    xxh3::write_digest(sums + blockIdx.x * most_kibs * xxh3::LANES, size, digests + 16 * blockIdx.x);
}
