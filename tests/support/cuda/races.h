// Finds races between the threads of one launch.
//
// The product's kernels use no barriers and no atomics. So on a GPU their threads run in any order, and a byte that
// one thread stores and another loads or stores has no defined value. On the CPU they run in one fixed order, which
// would hide that. This logs a launch's accesses, and looks for such a byte once the launch has ended.
#pragma once
#include <algorithm>
#include <cstdint>
#include <vector>

class RaceLog {
public:
    void note(uintptr_t address, size_t size, bool is_store, uint32_t thread) {
        const Access access{address, uint32_t(size), thread};
        if (is_store) return stores.push_back(access);
        // Every thread loads the same few tables. One record stands for all those loads.
        size_t& recent = recent_loads[address / 8 % RECENT];
        if (recent < loads.size() && loads[recent].address == address && loads[recent].size == size) {
            if (loads[recent].thread != thread) loads[recent].thread = MANY_THREADS;
            return;
        }
        recent = loads.size();
        loads.push_back(access);
    }

    // Returns an address at which two threads race, or 0.
    uintptr_t find_race() {
        std::sort(stores.begin(), stores.end(), [](const Access& a, const Access& b) { return a.address < b.address; });
        std::vector<Access> runs;  // The stored bytes, in order, and with no overlap.
        for (const Access& store : stores) {
            if (runs.empty() || runs.back().end() <= store.address) runs.push_back(store);
            else if (runs.back().thread != store.thread) return store.address;
            else runs.back().size = std::max(runs.back().end(), store.end()) - runs.back().address;
        }
        for (const Access& load : loads) {
            auto run = std::partition_point(runs.begin(), runs.end(), [&](const Access& each) { return each.end() <= load.address; });
            for (; run != runs.end() && run->address < load.end(); run++)
                if (run->thread != load.thread) return load.address;
        }
        return 0;
    }

private:
    static constexpr uint32_t MANY_THREADS = UINT32_MAX;
    static constexpr size_t RECENT = 4096;

    struct Access {
        uintptr_t address;
        uint32_t size, thread;
        uintptr_t end() const { return address + size; }
    };

    std::vector<Access> loads, stores;
    size_t recent_loads[RECENT] = {};  // Places in `loads`, by a few bits of the address.
};
