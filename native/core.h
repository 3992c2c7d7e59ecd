// The native core runs jobs for Python without the GIL: disk I/O, checksums, digests and strided copies.
//
// This file has the jobs, and what the core's files offer one another. strata_tiers/transfer/jobs.py has the same
// numbers and says what each means. Start reading at pool.cpp, which has the functions that Python calls.
#pragma once
#include <cstddef>

#include "tables.h"
#include "xxh3.h"

constexpr int64_t PAGE_BYTES = 4096;
constexpr int64_t PREFETCH_AHEAD_BYTES = 1024;  // How far a long copy asks for its source ahead of its loads.

// Only the core itself makes COPY_RUNS jobs. In those, `pieces` points to Runs instead of Pieces.
enum Op : int64_t { GATHER, SCATTER, DIGEST, DIGEST_MORE, TOUCH, READ, WRITE, COPY_RUNS };

// Positive statuses are errno values.
enum Status : int64_t { DONE = 0, NOT_RUN = -1, MISMATCH = -2, SHORT = -3, IN_FLIGHT = -4 };

// Stands in for pread and pwrite, so that tests can delay and break them. It returns a count, or minus an errno.
using Hook = int64_t (*)(int64_t op, int64_t fd, int64_t address, int64_t size, int64_t offset);

// One block's work. strata_tiers/transfer/native.py fills it in as a flat array of integers.
struct Job {
    int64_t op;
    int64_t address, size;  // Of the block in RAM.

    // For a READ or a WRITE.
    int64_t fd;
    int64_t direct_fd;   // The same file, opened for direct I/O, or -1.
    int64_t mapping;     // The address at which the file is mapped, or 0.
    int64_t slot_bytes;  // The room that a block has in the file.
    int64_t offset;      // In the file.
    int64_t seed;        // The value from which the block's CRC32C starts.
    int64_t checksum;    // A READ expects it, and a WRITE returns it.

    // For copies between the block and the engine's arrays.
    int64_t pieces;  // The address of the first Piece.
    int64_t piece_count;
    int64_t origin;  // The token at which the block's entry begins.

    int64_t hook;  // A Hook, or 0.

    // Results.
    int64_t status;
    unsigned char digest[16];  // Of a DIGEST.
};

// Contiguous bytes to copy within host memory.
struct Run {
    int64_t to, from, size;
};

// XXH3-128 of more than 240 bytes, which may come in any number of runs.
class Hasher {
public:
    explicit Hasher(int64_t size);  // The size of the whole input.
    void add(const char* data, int64_t size);
    // The same, while copying the bytes: they are loaded only once.
    void copy_and_add(char* to, const char* from, int64_t size);
    void finish(unsigned char* digest);

private:
    uint64_t lanes[xxh3::LANES];
    char partial[xxh3::STRIPE_BYTES];  // Collects a stripe that comes in several runs.
    char last[xxh3::STRIPE_BYTES];     // Collects the input's last 64 bytes.
    int64_t total;
    int64_t seen = 0;  // Bytes.
};

// crc32c.cpp
uint32_t crc32c(uint32_t seed, const char* data, size_t size);

// strided.cpp

// Gathers or scatters a block, as its op says. With a hasher, what is gathered is hashed too, in the same pass.
void copy_pieces(const Job& job, const View* views, Hasher* hasher = nullptr);
void copy_runs(const Run* runs, int64_t count);

// digest.cpp

// Gathers and hashes `count` jobs, which are one entry's blocks. The first job gets the digest.
void digest_blocks(Job* jobs, int64_t count, const View* views);

// job.cpp. A read and a write return a Status or an errno value.
void touch(const Job& job);
int64_t read_block(const Job& job);
int64_t write_block(Job& job);
