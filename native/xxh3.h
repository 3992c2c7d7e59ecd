// The steps of XXH3-128 for inputs of more than 240 bytes, for the native core and the kernels. Include tables.h first.
//
// Eight lanes take in stripes of 64 bytes. Within a KiB they only add, so KiBs can be summed in any order. Each KiB
// that has a byte after it ends in a scramble. The input's last 64 bytes are a stripe of their own, with another key.
namespace xxh3 {

constexpr int LANES = 8;
constexpr int STRIPE_BYTES = 64;
constexpr int STRIPES = 16;  // In a KiB.
constexpr int KIB = STRIPES * STRIPE_BYTES;

// Where each step's key begins in the secret, in bytes.
constexpr int SCRAMBLE_KEY = 128, LAST_STRIPE_KEY = 121, HIGH_HALF_KEY = 117, LOW_HALF_KEY = 11;

constexpr uint64_t PRIME32_1 = 0x9E3779B1, PRIME64_1 = 0x9E3779B185EBCA87, PRIME64_2 = 0xC2B2AE3D27D4EB4F;

// The specification's default secret, as little-endian words.
ON_DEVICE const uint64_t SECRET[24] = {
    0xBE4BA423396CFEB8, 0x1CAD21F72C81017C, 0xDB979083E96DD4DE, 0x1F67B3B7A4A44072,
    0x78E5C0CC4EE679CB, 0x2172FFCC7DD05A82, 0x8E2443F7744608B8, 0x4C263A81E69035E0,
    0xCB00C391BB52283C, 0xA32E531B8B65D088, 0x4EF90DA297486471, 0xD8ACDEA946EF1938,
    0x3F349CE33F76FAA8, 0x1D4F0BC7C7BBDCF9, 0x3159B4CD4BE0518A, 0x647378D9C97E9FC8,
    0xC3EBD33483ACC5EA, 0xEB6313FAFFA081C5, 0x49DAF0B751DD0D17, 0x9E68D429265516D3,
    0xFCA1477D58BE162B, 0xCE31D07AD1B8F88F, 0x280416958F3ACB45, 0x7E404BBBCAFBD7AF,
};
ON_DEVICE const uint64_t FIRST_LANES[LANES] = {
    0xC2B2AE3D, PRIME64_1, PRIME64_2, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME32_1,
};

// The eight bytes of the secret at this offset.
ON_DEVICE inline uint64_t key_at(int offset) {
    const int index = offset / 8;
    const int shift = offset % 8 * 8;
    return shift ? (SECRET[index] >> shift) | (SECRET[index + 1] << (64 - shift)) : SECRET[index];
}

// What a stripe adds to a lane, given the lane's own word and that of the other lane in its pair.
ON_DEVICE inline uint64_t term(uint64_t own, uint64_t other, uint64_t key) {
    const uint64_t keyed = own ^ key;
    return other + (keyed & 0xFFFFFFFF) * (keyed >> 32);
}

ON_DEVICE inline uint64_t scrambled(uint64_t lane, uint64_t key) { return (lane ^ (lane >> 47) ^ key) * PRIME32_1; }

// The two halves of the 128-bit product, XORed. NVRTC has no 128-bit integer by default.
ON_DEVICE inline uint64_t folded_product(uint64_t a, uint64_t b) {
    const uint64_t a_low = a & 0xFFFFFFFF, a_high = a >> 32;
    const uint64_t b_low = b & 0xFFFFFFFF, b_high = b >> 32;
    const uint64_t first = a_high * b_low + ((a_low * b_low) >> 32);
    const uint64_t second = a_low * b_high + (first & 0xFFFFFFFF);
    return (a * b) ^ (a_high * b_high + (first >> 32) + (second >> 32));
}

// One half of the digest: the lanes, merged into `sum` and then mixed.
ON_DEVICE inline uint64_t merged(const uint64_t* lanes, int key, uint64_t sum) {
    for (int lane = 0; lane < LANES; lane += 2)
        sum += folded_product(lanes[lane] ^ key_at(key + 8 * lane), lanes[lane + 1] ^ key_at(key + 8 * lane + 8));
    sum = (sum ^ (sum >> 37)) * 0x165667919E3779F9;
    return sum ^ (sum >> 32);
}

// Writes the 16 bytes that the xxhash package gives: the high half first, each half big-endian.
ON_DEVICE inline void write_digest(const uint64_t* lanes, uint64_t size, unsigned char* digest) {
    const uint64_t halves[2] = {
        merged(lanes, HIGH_HALF_KEY, ~(size * PRIME64_2)),
        merged(lanes, LOW_HALF_KEY, size * PRIME64_1),
    };
    for (int i = 0; i < 16; i++) digest[i] = (unsigned char)(halves[i / 8] >> (56 - i % 8 * 8));
}

}  // namespace xxh3
