// Entries' digests on the host, taken as their bytes are gathered. xxh3.h explains lanes, stripes and scrambles.
#include <algorithm>
#include <cstring>

#include "core.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace {

using namespace xxh3;

void add_stripe(uint64_t* lanes, const char* stripe, int key) {
    uint64_t words[LANES];
    memcpy(words, stripe, sizeof words);
    for (int lane = 0; lane < LANES; lane++) lanes[lane] += term(words[lane], words[lane ^ 1], key_at(key + 8 * lane));
}

void scramble(uint64_t* lanes) {
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = scrambled(lanes[lane], key_at(SCRAMBLE_KEY + 8 * lane));
}

// Takes in the input's stripes from number `first` up to `end`, and copies them if there is a `to`.
void add_stripes_plain(uint64_t* lanes, const char* data, int64_t first, int64_t end, char* to) {
    if (to) memcpy(to, data, (end - first) * STRIPE_BYTES);
    for (int64_t stripe = first; stripe < end; stripe++, data += STRIPE_BYTES) {
        add_stripe(lanes, data, stripe % STRIPES * 8);
        if (stripe % STRIPES == STRIPES - 1) scramble(lanes);
    }
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2")))

AVX2 __m256i load(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }

// `term` of xxh3.h, for four lanes.
AVX2 __m256i four_terms(__m256i words, __m256i keys) {
    __m256i keyed = words ^ keys;
    __m256i pairs_swapped = _mm256_shuffle_epi32(words, _MM_SHUFFLE(1, 0, 3, 2));
    return _mm256_add_epi64(pairs_swapped, _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
}

// `scrambled` of xxh3.h, for four lanes. AVX2 multiplies only 32 bits by 32, so each lane goes in two halves.
AVX2 __m256i four_scrambled(__m256i lanes, __m256i keys) {
    __m256i mixed = lanes ^ _mm256_srli_epi64(lanes, 47) ^ keys;
    __m256i prime = _mm256_set1_epi64x(PRIME32_1);
    __m256i high = _mm256_mul_epu32(_mm256_srli_epi64(mixed, 32), prime);
    return _mm256_add_epi64(_mm256_mul_epu32(mixed, prime), _mm256_slli_epi64(high, 32));
}

// As add_stripes_plain. `to` must be aligned to 32 bytes.
AVX2 void add_stripes_avx2(uint64_t* lanes, const char* data, int64_t first, int64_t end, char* to) {
    __m256i low = load(lanes), high = load(lanes + 4);
    for (uint64_t stripe = first; stripe < uint64_t(end); stripe++, data += STRIPE_BYTES) {
        const uint64_t* keys = SECRET + stripe % STRIPES;
        const __m256i low_words = load(data), high_words = load(data + 32);
        _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(data) + PREFETCH_AHEAD_BYTES), _MM_HINT_T0);
        if (to) {  // These stores bypass the CPU's cache, as those of copy_run in strided.cpp do.
            _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low_words);
            _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high_words);
            to += STRIPE_BYTES;
        }
        low = _mm256_add_epi64(low, four_terms(low_words, load(keys)));
        high = _mm256_add_epi64(high, four_terms(high_words, load(keys + 4)));
        if (stripe % STRIPES == STRIPES - 1) {
            low = four_scrambled(low, load(SECRET + SCRAMBLE_KEY / 8));
            high = four_scrambled(high, load(SECRET + SCRAMBLE_KEY / 8 + 4));
        }
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(lanes), low);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(lanes + 4), high);
}
#endif

void add_stripes(uint64_t* lanes, const char* data, int64_t first, int64_t end, char* to = nullptr) {
#if defined(__x86_64__) && !defined(WITHOUT_AVX2)
    if (__builtin_cpu_supports("avx2") && reinterpret_cast<uintptr_t>(to) % 32 == 0)
        return add_stripes_avx2(lanes, data, first, end, to);
#endif
    add_stripes_plain(lanes, data, first, end, to);
}

// Whether gathering writes every byte of the block, in order.
bool gathers_all(const Job& job, const View* views) {
    auto pieces = reinterpret_cast<const Piece*>(job.pieces);
    int64_t end = 0;
    for (int64_t i = 0; i < job.piece_count; i++) {
        if (pieces[i].offset != end || !views[pieces[i].view].address) return false;
        end += pieces[i].size;
    }
    return end == job.size;
}

}  // namespace

Hasher::Hasher(int64_t size) : total(size) { std::copy_n(FIRST_LANES, LANES, lanes); }

void Hasher::add(const char* data, int64_t size) {
    const int64_t last_begins = total - STRIPE_BYTES;
    const int64_t from = std::max(seen, last_begins);
    if (from < seen + size) memcpy(last + (from - last_begins), data + (from - seen), seen + size - from);

    // Only a stripe with a byte after it is taken in here. `finish` takes in the last one.
    const int64_t end = std::min(seen + size, (total - 1) / STRIPE_BYTES * STRIPE_BYTES);
    for (int64_t at = seen, count; at < end; at += count, data += count) {
        const int64_t stripe = at / STRIPE_BYTES;
        const int64_t within = at % STRIPE_BYTES;
        if (within == 0 && end - at >= STRIPE_BYTES) {
            count = end / STRIPE_BYTES * STRIPE_BYTES - at;
            add_stripes(lanes, data, stripe, end / STRIPE_BYTES);
        } else {
            count = std::min(end - at, STRIPE_BYTES - within);
            memcpy(partial + within, data, count);
            if (within + count == STRIPE_BYTES) add_stripes(lanes, partial, stripe, stripe + 1);
        }
    }
    seen += size;
}

void Hasher::copy_and_add(char* to, const char* from, int64_t size) {
    // Whole stripes, short of the input's last, take the fast way. The bytes around them go by `add`.
    const int64_t to_next_stripe = -seen & (STRIPE_BYTES - 1);
    const int64_t head = std::min(size, to_next_stripe);
    const int64_t room = std::min(size, total - STRIPE_BYTES - seen) - head;
    const int64_t stripes = std::max<int64_t>(room, 0) / STRIPE_BYTES;
    const int64_t tail = head + stripes * STRIPE_BYTES;  // Where the bytes after those stripes begin.
    if (head) {
        memcpy(to, from, head);
        add(from, head);
    }
    add_stripes(lanes, from + head, seen / STRIPE_BYTES, seen / STRIPE_BYTES + stripes, to + head);
    seen += stripes * STRIPE_BYTES;
    if (tail < size) {
        memcpy(to + tail, from + tail, size - tail);
        add(from + tail, size - tail);
    }
}

void Hasher::finish(unsigned char* digest) {
    add_stripe(lanes, last, LAST_STRIPE_KEY);
    write_digest(lanes, total, digest);
}

void digest_blocks(Job* jobs, int64_t count, const View* views) {
    int64_t size = 0;
    for (int64_t i = 0; i < count; i++) size += jobs[i].size;
    Hasher hasher(size);
    for (const Job* job = jobs; job < jobs + count; job++) {
        const bool in_one_pass = gathers_all(*job, views);
        copy_pieces(*job, views, in_one_pass ? &hasher : nullptr);
        if (!in_one_pass) hasher.add(reinterpret_cast<const char*>(job->address), job->size);
    }
    hasher.finish(jobs->digest);
}
