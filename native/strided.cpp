// Copies between a block and arrays with any strides.
#include <algorithm>
#include <cstring>

#include "core.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace {

constexpr int64_t LINE_BYTES = 64;  // Of the CPU's cache.

// A memcpy whose stores bypass the CPU's cache, because nobody reads these bytes soon. That saves the read of the
// target's cache line with which an ordinary store begins. The caller must end with an sfence.
void copy_run(char* to, const char* from, int64_t size) {
#if defined(__x86_64__)
    constexpr int64_t LEAST_STREAMED_BYTES = 256;
    if (size >= LEAST_STREAMED_BYTES && reinterpret_cast<uintptr_t>(to) % 16 == 0) {
        auto stream = [&](int count) {  // Copies `count` words of 16 bytes.
            // All loads come first, because a load stalls if it follows a store to the same offset in a page.
            __m128i words[4];
            for (int i = 0; i < count; i++) words[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i);
            for (int i = 0; i < count; i++) _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i, words[i]);
            to += 16 * count;
            from += 16 * count;
            size -= 16 * count;
        };
        while (reinterpret_cast<uintptr_t>(to) % LINE_BYTES) stream(1);
        while (size >= LINE_BYTES) {
            const uintptr_t later = reinterpret_cast<uintptr_t>(from) + PREFETCH_AHEAD_BYTES;
            _mm_prefetch(reinterpret_cast<const char*>(later), _MM_HINT_T0);
            stream(4);
        }
        while (size >= 16) stream(1);
    }
#endif
    if (size) memcpy(to, from, size);
}

// Copies whole rows of a transposed array, a column at a time. Row by row, each item would be in another cache line
// and another page.
template <class Item>
void copy_by_columns(const View& view, int64_t first_row, char* flat, int64_t rows, bool gather) {
    const int64_t columns = view.extents[1];
    const int64_t item = sizeof(Item);
    const int64_t row_bytes = columns * item;
    for (int64_t column = 0; column < columns; column++) {
        char* strided = reinterpret_cast<char*>(view.address + column * view.strides[1] + first_row * item);
        char* packed = flat + column * item;
        for (int64_t row = 0; row < rows; row++, packed += row_bytes, strided += item) {
            if (gather) memcpy(packed, strided, item);
            else memcpy(strided, packed, item);
        }
    }
}

// Returns false, and copies nothing, unless the range is whole rows of a transposed matrix of 2- or 4-byte items.
bool copy_transposed(const View& view, int64_t start, char* flat, int64_t size, bool gather) {
    if (view.dims != 2 || view.strides[0] != view.run_bytes) return false;
    const int64_t row_bytes = view.extents[1] * view.run_bytes;
    if ((view.run_bytes != 2 && view.run_bytes != 4) || start % row_bytes || size % row_bytes) return false;
    auto copy = view.run_bytes == 2 ? copy_by_columns<uint16_t> : copy_by_columns<uint32_t>;
    copy(view, start / row_bytes, flat, size / row_bytes, gather);
    return true;
}

// Copies `size` bytes between `flat` and the view's bytes, in C order, from `start`.
void copy_range(const View& view, int64_t start, char* flat, int64_t size, bool gather, Hasher* hasher) {
    if (copy_transposed(view, start, flat, size, gather)) {
        if (hasher) hasher->add(flat, size);
        return;
    }
    // Find the run in which the range begins: its index in each dimension, and its address.
    int64_t index[MAX_DIMS] = {};
    int64_t run = view.address;
    int64_t skip = start % view.run_bytes;
    int64_t rest = start / view.run_bytes;
    for (int dim = view.dims - 1; dim >= 0; dim--) {
        index[dim] = rest % view.extents[dim];
        rest /= view.extents[dim];
        run += index[dim] * view.strides[dim];
    }
    while (size > 0) {
        int64_t count = std::min(size, view.run_bytes - skip);
        char* strided = reinterpret_cast<char*>(run + skip);
        if (hasher) hasher->copy_and_add(flat, strided, count);
        else if (gather) copy_run(flat, strided, count);
        else copy_run(strided, flat, count);
        flat += count;
        size -= count;
        skip = 0;
        // Step to the next run, as an odometer does.
        for (int dim = view.dims - 1; dim >= 0; dim--) {
            run += view.strides[dim];
            if (++index[dim] < view.extents[dim]) break;
            run -= view.extents[dim] * view.strides[dim];
            index[dim] = 0;
        }
    }
}

}  // namespace

void copy_pieces(const Job& job, const View* views, Hasher* hasher) {
    auto pieces = reinterpret_cast<const Piece*>(job.pieces);
    const bool gather = job.op != SCATTER && job.op != READ;
    for (int64_t i = 0; i < job.piece_count; i++) {
        const Piece& piece = pieces[i];
        if (!views[piece.view].address) continue;
        char* flat = reinterpret_cast<char*>(job.address + piece.offset);
        copy_range(views[piece.view], piece.start_at(job.origin), flat, piece.size, gather, hasher);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

void copy_runs(const Run* runs, int64_t count) {
    // A sparse read's rows are short and far apart, so the CPU cannot guess where the next one is.
    constexpr int64_t RUNS_AHEAD = 4, PREFETCH_BYTES = 1024;
    for (int64_t i = 0; i < count; i++) {
        const Run& later = runs[std::min(i + RUNS_AHEAD, count - 1)];
        for (int64_t at = 0; at < std::min(later.size, PREFETCH_BYTES); at += LINE_BYTES)
            __builtin_prefetch(reinterpret_cast<const char*>(later.from + at));
        copy_run(reinterpret_cast<char*>(runs[i].to), reinterpret_cast<const char*>(runs[i].from), runs[i].size);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
}
