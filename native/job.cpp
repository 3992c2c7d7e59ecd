// The jobs that make system calls: one block to or from a slab file, and touching memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "core.h"

namespace {

// Disk transfers move whole pages.
int64_t padded(int64_t size) { return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

// Repeats `call`, which is pread or pwrite, until the whole block has moved.
template <class Call>
int64_t transfer(Call call, int fd, const Job& job) {
    auto buffer = reinterpret_cast<char*>(job.address);
    for (int64_t done = 0, size = padded(job.size); done < size;) {
        ssize_t count = call(fd, buffer + done, size - done, job.offset + done);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return errno;
        if (count == 0) return SHORT;
        done += count;
    }
    return DONE;
}

// Tries direct I/O, and then buffered I/O. Direct I/O answers EINVAL to an alignment that it dislikes, as after a
// partial transfer.
template <class Call>
int64_t transfer_fastest(Call call, const Job& job) {
    auto hooked = [&](int fd, char* buffer, int64_t size, int64_t offset) -> ssize_t {
        int64_t count = reinterpret_cast<Hook>(job.hook)(job.op, fd, reinterpret_cast<int64_t>(buffer), size, offset);
        if (count < 0) errno = int(-count);
        return count;
    };
    if (job.hook) return transfer(hooked, job.fd, job);
    int64_t status = job.direct_fd >= 0 ? transfer(call, job.direct_fd, job) : EINVAL;
    return status == EINVAL ? transfer(call, job.fd, job) : status;
}

#ifdef __linux__
// Advice for madvise, since Linux 5.14. Older kernels refuse it, and the first use of the pages faults them in.
constexpr int POPULATE_READ = 22, POPULATE_WRITE = 23;

// Whether all of these mapped pages are in the page cache.
bool is_cached(void* source, int64_t size) {
    std::vector<unsigned char> pages(size / PAGE_BYTES);
    return mincore(source, size, pages.data()) == 0 &&
           std::all_of(pages.begin(), pages.end(), [](unsigned char page) { return page & 1; });
}

// Reads the block out of the file's mapping. Returns false if the caller should use pread instead.
// The kernel does the copy, so a truncated or failing file gives an error where memcpy would raise SIGBUS.
bool read_mapped(const Job& job) {
    size_t size = padded(job.size);
    iovec from{reinterpret_cast<void*>(job.mapping + job.offset), size};
    iovec to{reinterpret_cast<void*>(job.address), size};
    bool cached = is_cached(from.iov_base, size);
    if (!cached && job.direct_fd >= 0) return false;  // A cold block is left to direct I/O.
    madvise(from.iov_base, size, POPULATE_READ);
    bool copied = process_vm_readv(getpid(), &to, 1, &from, 1, 0) == ssize_t(size);
    // Unmap the pages, or they count as this process's memory. It is the whole slot, as a huge page goes only whole.
    madvise(from.iov_base, job.slot_bytes, MADV_DONTNEED);
    // The RAM tier has the block now. Giving these pages back also lets the next read reuse them.
    if (!cached) posix_fadvise(job.fd, job.offset, job.slot_bytes, POSIX_FADV_DONTNEED);
    return copied;
}
#else
bool read_mapped(const Job&) { return false; }
#endif

}  // namespace

// Has the kernel commit the memory. No byte changes, so the memory may be in use meanwhile.
void touch([[maybe_unused]] const Job& job) {
#ifdef __linux__
    madvise(reinterpret_cast<void*>(job.address), job.size, POPULATE_WRITE);
#endif
}

int64_t read_block(const Job& job) {
    const bool is_read = !job.hook && job.mapping && read_mapped(job);
    if (!is_read) {
        const int64_t status = transfer_fastest(pread, job);
        if (status != DONE) return status;
    }
    return crc32c(job.seed, reinterpret_cast<char*>(job.address), job.size) == job.checksum ? DONE : MISMATCH;
}

int64_t write_block(Job& job) {
    auto buffer = reinterpret_cast<char*>(job.address);
    memset(buffer + job.size, 0, padded(job.size) - job.size);  // The padding may hold bytes of another conversation.
    job.checksum = crc32c(job.seed, buffer, job.size);
    return transfer_fastest(pwrite, job);
}
