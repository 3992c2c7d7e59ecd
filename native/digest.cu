// The kernels that take entries' digests straight from the engine's arrays. This text is compiled after kernels.cu.
//
// Each "block" of the window is a whole entry here: its pieces cover it in order, and its address is not used.
//
// XXH3 takes in stripes of 64 bytes. The 16 stripes of a KiB only add to its eight lanes, so they can be summed in any
// order. Only the scramble after each KiB depends on what came before.
//
// An entry's pieces may lie on several cards. Nearly all of the work is in sum_kibs, which every card runs at once on
// its own pieces. What is left must go through the entry in order. So the cards take turns at that, and each leaves a
// Handover in pinned RAM for the next. With one card there is one turn.

// The state of the hash after an entry's first `position` bytes.
struct Handover {
    int64_t position;
    uint64_t lanes[xxh3::LANES];
    uint64_t recent[xxh3::LANES];  // The 64 bytes before `position`, if the next card needs them to complete a stripe.
};

// Reads an entry's bytes where they lie in the arrays. Those on another card read as zeros.
class EntryReader {
public:
    __device__ EntryReader(const Window* window, int64_t entry)
        : views(window->views()), view_count(window->view_count), block(window->blocks()[entry]),
          pieces(window->pieces() + block.first_piece) {}

    __device__ int64_t size() const { return pieces[block.piece_count - 1].offset + pieces[block.piece_count - 1].size; }

    // Whether this byte is on this card.
    __device__ bool has(int64_t at) { return address_of(at); }

    // The first byte from `at` on that is on another card, or else the entry's size.
    __device__ int64_t end_of_own_bytes(int64_t at) const {
        for (int index = piece_at(at); index < block.piece_count && is_own(pieces[index]); index++)
            at = pieces[index].offset + pieces[index].size;
        return at;
    }

    __device__ uint64_t byte(int64_t at) {
        const int64_t address = address_of(at);
        return address ? *(const unsigned char*)address : 0;
    }

    __device__ uint64_t word(int64_t at) {
        const int64_t address = address_of(at);
        if (address && at + 8 <= end && address % 8 == 0) return *(const uint64_t*)address;
        uint64_t bytes = 0;
#pragma unroll 1  // Each copy of this rare path has a whole `seek` in it, and unrolled they take 15 s to compile.
        for (int i = 0; i < 8; i++) bytes |= byte(at + i) << (8 * i);
        return bytes;
    }

private:
    const View* views;
    const int64_t view_count;
    const Window::Block block;
    const Piece* pieces;
    // The entry's bytes from `begin` to `end` are contiguous at the address `run`. If that is 0, another card has them.
    int64_t begin = 0, end = 0, run = 0;

    __device__ bool is_own(const Piece& piece) const { return piece.view < view_count && views[piece.view].address; }

    __device__ int64_t address_of(int64_t at) {
        if (at < begin || at >= end) seek(at);
        return run ? run + (at - begin) : 0;
    }

    // The index of the piece that has this byte.
    __device__ int piece_at(int64_t at) const {
        int low = 0;
        for (int high = int(block.piece_count); high - low > 1;) {
            const int middle = (low + high) / 2;
            if (pieces[middle].offset <= at) low = middle;
            else high = middle;
        }
        return low;
    }

    // Finds the contiguous bytes from `at` on.
    __device__ void seek(int64_t at) {
        const Piece& piece = pieces[piece_at(at)];
        begin = at;
        end = piece.offset + piece.size;
        run = 0;
        if (!is_own(piece)) return;
        const View& view = views[piece.view];
        const uint64_t start = piece.start_at(block.origin) + (at - piece.offset);
        const int64_t run_end = at + view.run_bytes - int64_t(start % uint64_t(view.run_bytes));
        run = address_in(view, start);
        if (run_end < end) end = run_end;
    }
};

// A thread sums one pair of lanes over one KiB. blockIdx.y picks the entry. `sums` has eight words for each of
// `most_kibs` KiBs of each entry. The entry's last KiB, and one that two cards share, are left to take_turn.
extern "C" __global__ void sum_kibs(const Window* window, uint64_t* sums, int64_t most_kibs) {
    using namespace xxh3;
    EntryReader entry(window, blockIdx.y);
    const int64_t thread = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t kib = thread / (LANES / 2);
    const int lane = thread % (LANES / 2) * 2;  // The first of this thread's pair.
    if ((kib + 1) * KIB >= entry.size() || !entry.has(kib * KIB + 8 * lane)) return;

    uint64_t even = 0, odd = 0;
    for (int stripe = 0; stripe < STRIPES; stripe++) {
        const int64_t at = kib * KIB + stripe * STRIPE_BYTES + 8 * lane;
        const int key = 8 * stripe + 8 * lane;
        const uint64_t first = entry.word(at);
        const uint64_t second = entry.word(at + 8);
        even += term(first, second, key_at(key));
        odd += term(second, first, key_at(key + 8));
    }
    uint64_t* own = sums + (blockIdx.y * most_kibs + kib) * LANES + lane;
    own[0] = even;
    own[1] = odd;
}

// One card's turn. A thread takes one lane of one entry from where the last turn stopped, as far as this card's bytes
// go. blockIdx.x picks the entry. `before` is null in the first turn.
extern "C" __global__ void take_turn(const Window* window, const uint64_t* sums, int64_t most_kibs,
                                     const Handover* before, Handover* after) {
    using namespace xxh3;
    EntryReader entry(window, blockIdx.x);
    const int lane = threadIdx.x;
    const int64_t size = entry.size();
    const int64_t begin = before ? before[blockIdx.x].position : 0;
    const int64_t end = entry.end_of_own_bytes(begin);
    const uint64_t scramble_key = key_at(SCRAMBLE_KEY + 8 * lane);
    uint64_t value = before ? before[blockIdx.x].lanes[lane] : FIRST_LANES[lane];

    // Eight bytes of the entry. Those before `begin` are on another card, which has handed them over.
    const auto word = [&](int64_t at) {
        if (at >= begin) return entry.word(at);
        uint64_t bytes = 0;
#pragma unroll 1
        for (int i = 0; i < 8; i++, at++) {
            if (at >= begin) {
                bytes |= entry.byte(at) << (8 * i);
            } else if (at >= 0) {
                const unsigned char* recent = (const unsigned char*)before[blockIdx.x].recent;
                bytes |= uint64_t(recent[at - begin + STRIPE_BYTES]) << (8 * i);
            }
        }
        return bytes;
    };
    const auto stripe_term = [&](int64_t at, int key) {
        return term(word(at + 8 * lane), word(at + 8 * (lane ^ 1)), key_at(key + 8 * lane));
    };

    // A stripe belongs to the card that has its last byte. The stripe that ends the entry is a special one.
    const int64_t stripes = (end < size ? end : size - 1) / STRIPE_BYTES;
    for (int64_t stripe = begin / STRIPE_BYTES; stripe < stripes;) {
        if (stripe % STRIPES == 0 && stripe * STRIPE_BYTES >= begin && stripe + STRIPES <= stripes) {
            // Whole KiBs of this card's bytes, which sum_kibs has summed.
            const uint64_t* own_sums = sums + blockIdx.x * most_kibs * LANES + lane;
#pragma unroll 32
            for (int64_t kib = stripe / STRIPES; kib < stripes / STRIPES; kib++)
                value = scrambled(value + own_sums[kib * LANES], scramble_key);
            stripe = stripes / STRIPES * STRIPES;
        } else {
            value += stripe_term(stripe * STRIPE_BYTES, 8 * int(stripe % STRIPES));
            stripe++;
            if (stripe % STRIPES == 0) value = scrambled(value, scramble_key);
        }
    }
    if (begin < size && end == size) value += stripe_term(size - STRIPE_BYTES, LAST_STRIPE_KEY);

    Handover& next = after[blockIdx.x];
    next.lanes[lane] = value;
    if (lane == 0) next.position = end;
    // The next card completes the stripe in which this one stopped, or the last stripe, which overlaps earlier ones.
    const bool is_inside_a_stripe = end < size && (end % STRIPE_BYTES || end > size - STRIPE_BYTES);
    if (is_inside_a_stripe) next.recent[lane] = word(end - STRIPE_BYTES + 8 * lane);
}

// A thread block of one thread merges one entry's lanes, after the last turn.
extern "C" __global__ void merge_lanes(const Handover* handovers, unsigned char* digests) {
    const Handover last = handovers[blockIdx.x];
    uint64_t words[2];  // Two stores cross the bus sooner than sixteen.
    xxh3::write_digest(last.lanes, last.position, (unsigned char*)words);
    for (int i = 0; i < 2; i++) ((uint64_t*)digests)[2 * blockIdx.x + i] = words[i];
}
