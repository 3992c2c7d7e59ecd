// The tables that Python fills in. Every field is 64 bits wide, so a table is a flat array of integers.
// strata_tiers/tiers/jobs.py and views.py describe the same fields.
#pragma once
#include <cstddef>
#include <cstdint>

constexpr int MAX_DIMS = 6;
constexpr int64_t PAGE_BYTES = 4096;

// An array as runs of contiguous bytes, outermost dimension first. Address 0 means "not in host memory".
struct View {
    int64_t address, run_bytes, dims, extents[MAX_DIMS], strides[MAX_DIMS];
};

// `size` bytes at `offset` in a block are the view's bytes, in C order, from `start` past the origin's row.
struct Piece {
    int64_t view, offset, size, start, row_bytes, every;
};

enum Op : int64_t { GATHER, SCATTER, READ, WRITE };

// Positive statuses are errno values.
enum Status : int64_t { DONE = 0, NOT_RUN = -1, MISMATCH = -2, SHORT = -3, IN_FLIGHT = -4 };

// One block's work. A READ is checked and then scattered; a WRITE returns its checksum.
struct Job {
    int64_t op, address, size;
    int64_t fd, direct_fd, mapping, slot_bytes, offset;
    int64_t seed, checksum;
    int64_t pieces, piece_count, origin;
    int64_t status;
};

uint32_t crc32c(uint32_t seed, const char* data, size_t size);
void copy_pieces(const Job& job, const View* views);
int64_t read_block(const Job& job);
int64_t write_block(Job& job);
