// The native core's jobs, and what its files offer one another. strata_tiers/transfer/jobs.py has the same fields.
#pragma once
#include <cstddef>

#include "tables.h"
#include "xxh3.h"

constexpr int64_t PAGE_BYTES = 4096;

// Only the core itself makes COPY_RUNS jobs. Their `pieces` are Runs.
enum Op : int64_t { GATHER, SCATTER, DIGEST, DIGEST_MORE, TOUCH, READ, WRITE, COPY_RUNS };

// Positive statuses are errno values.
enum Status : int64_t { DONE = 0, NOT_RUN = -1, MISMATCH = -2, SHORT = -3, IN_FLIGHT = -4 };

// Stands in for pread and pwrite, so that tests can delay and break them. It returns a count, or minus an errno.
using Hook = int64_t (*)(int64_t op, int64_t fd, int64_t address, int64_t size, int64_t offset);

// One block's work. A WRITE returns its checksum, and a DIGEST its digest.
struct Job {
    int64_t op, address, size;
    int64_t fd, direct_fd, mapping, slot_bytes, offset;
    int64_t seed, checksum;
    int64_t pieces, piece_count, origin;
    int64_t hook;  // A Hook, or 0.
    int64_t status;
    unsigned char digest[16];
};

// Contiguous bytes to copy within host memory.
struct Run {
    int64_t to, from, size;
};

// XXH3-128 of more than 240 bytes, which may come in any number of runs.
class Hasher {
public:
    explicit Hasher(int64_t size);
    void add(const char* data, int64_t size);
    // The same, while copying the bytes: they are loaded only once.
    void copy_and_add(char* to, const char* from, int64_t size);
    void finish(unsigned char* digest);

private:
    uint64_t lanes[xxh3::LANES];
    char partial[xxh3::STRIPE_BYTES], last[xxh3::STRIPE_BYTES];
    int64_t total, seen = 0;
};

uint32_t crc32c(uint32_t seed, const char* data, size_t size);
// With a hasher, what is gathered is hashed too, in the same pass.
void copy_pieces(const Job& job, const View* views, Hasher* hasher = nullptr);
void copy_runs(const Run* runs, int64_t count);
// `count` jobs are one entry's blocks. The first gets the digest.
void digest_blocks(Job* jobs, int64_t count, const View* views);
void touch(const Job& job);
int64_t read_block(const Job& job);
int64_t write_block(Job& job);
