// CRC32C, the checksum of blocks on disk.
//
// The CPU's instruction takes three cycles, but a new one can start in each cycle. So three stripes of the input are
// summed side by side, and their CRCs are then joined. A CPU without the instruction goes byte by byte.
#include <array>
#include <cstring>

#include "core.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define HARDWARE __attribute__((target("sse4.2")))
#define CRC_WORD _mm_crc32_u64
#define HAS_HARDWARE __builtin_cpu_supports("sse4.2")
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#define HARDWARE
#define CRC_WORD __crc32cd
#define HAS_HARDWARE true
#endif

namespace {

using Table = std::array<uint32_t, 256>;
constexpr uint32_t POLYNOMIAL = 0x82F63B78;

const Table BYTE_TABLE = [] {
    Table table{};
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? POLYNOMIAL : 0);
        table[byte] = crc;
    }
    return table;
}();

uint32_t bytewise(uint32_t crc, const char* data, size_t size) {
    while (size--) crc = (crc >> 8) ^ BYTE_TABLE[(crc ^ uint8_t(*data++)) & 0xFF];
    return crc;
}

#ifdef HARDWARE
constexpr size_t STRIPE_BYTES = 8192;

// What each byte of a CRC becomes after a stripe of zeros. CRCs are linear, so this joins stripes.
const std::array<Table, 4> SKIP_TABLES = [] {
    static const char zeros[STRIPE_BYTES] = {};
    std::array<Table, 4> tables{};
    for (int bit = 0; bit < 32; bit++) {
        uint32_t skipped = bytewise(1u << bit, zeros, STRIPE_BYTES);
        for (int byte = 0; byte < 256; byte++)
            if ((byte >> (bit % 8)) & 1) tables[bit / 8][byte] ^= skipped;
    }
    return tables;
}();

uint32_t skip_stripe(uint32_t crc) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) result ^= SKIP_TABLES[i][(crc >> (8 * i)) & 0xFF];
    return result;
}

uint64_t word_at(const char* data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

HARDWARE uint32_t striped(uint32_t crc, const char* data, size_t size) {
    for (; size >= 3 * STRIPE_BYTES; data += 3 * STRIPE_BYTES, size -= 3 * STRIPE_BYTES) {
        uint64_t first = crc, second = 0, third = 0;
        for (size_t i = 0; i < STRIPE_BYTES; i += 8) {
            first = CRC_WORD(first, word_at(data + i));
            second = CRC_WORD(second, word_at(data + STRIPE_BYTES + i));
            third = CRC_WORD(third, word_at(data + 2 * STRIPE_BYTES + i));
        }
        crc = skip_stripe(skip_stripe(first) ^ second) ^ third;
    }
    for (; size >= 8; data += 8, size -= 8) crc = CRC_WORD(crc, word_at(data));
    return bytewise(crc, data, size);
}
#endif

}  // namespace

uint32_t crc32c(uint32_t seed, const char* data, size_t size) {
#ifdef HARDWARE
    if (HAS_HARDWARE) return ~striped(~seed, data, size);
#endif
    return ~bytewise(~seed, data, size);
}
