// Gather and scatter between blocks and strided arrays. NVRTC compiles this file on first use.
// Threads never cooperate, so the tests can run the same code on a CPU.
typedef long long i64;

constexpr int MAX_DIMS = 6;
constexpr int MAX_PIECES = 24;  // A launch may carry 4 KiB of arguments.

// As in core.h.
struct View { i64 address, run_bytes, dims, extents[MAX_DIMS], strides[MAX_DIMS]; };
struct Piece { View view; i64 offset, size, start, row_bytes, every; };
struct Pieces { Piece at[MAX_PIECES]; };

// `size` bytes at `source` are the view's bytes, in C order, from `start`.
struct Span { i64 source, start, size; };

template <class Word>
__device__ inline void copy_words(const View& view, i64 start, i64 flat, i64 size, bool gather, i64 thread, i64 threads) {
    for (i64 at = thread * i64(sizeof(Word)); at < size; at += threads * i64(sizeof(Word))) {
        i64 rest = (start + at) / view.run_bytes;
        i64 strided = view.address + (start + at) % view.run_bytes;
        for (int dim = int(view.dims) - 1; dim >= 0; dim--) {
            strided += rest % view.extents[dim] * view.strides[dim];
            rest /= view.extents[dim];
        }
        if (gather) *(Word*)(flat + at) = *(const Word*)strided;
        else *(Word*)strided = *(const Word*)(flat + at);
    }
}

// Uses the widest word that every address is a multiple of.
__device__ inline void copy_range(const View& view, i64 start, i64 flat, i64 size, bool gather, i64 thread, i64 threads) {
    i64 bits = view.address | view.run_bytes | start | flat | size;
    for (int dim = 0; dim < view.dims; dim++) bits |= view.strides[dim];
    if (bits % 16 == 0) copy_words<uint4>(view, start, flat, size, gather, thread, threads);
    else if (bits % 4 == 0) copy_words<unsigned>(view, start, flat, size, gather, thread, threads);
    else copy_words<unsigned char>(view, start, flat, size, gather, thread, threads);
}

// One block in VRAM to or from the arrays. blockIdx.y picks the piece.
extern "C" __global__ void move_pieces(const Pieces pieces, i64 block, i64 origin, i64 gather) {
    const Piece piece = pieces.at[blockIdx.y];
    i64 start = piece.start + origin / piece.every * piece.row_bytes;
    copy_range(piece.view, start, block + piece.offset, piece.size, gather != 0,
               i64(blockIdx.x) * blockDim.x + threadIdx.x, i64(gridDim.x) * blockDim.x);
}

// Rows from anywhere in VRAM or pinned RAM into one array. blockIdx.x picks the span.
extern "C" __global__ void collect_spans(const View view, const Span* spans) {
    const Span span = spans[blockIdx.x];
    copy_range(view, span.start, span.source, span.size, false, threadIdx.x, blockDim.x);
}
