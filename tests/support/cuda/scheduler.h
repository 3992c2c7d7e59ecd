// Queues work on streams, and decides when it runs: as late as the stream rules allow, or at random moments.
#pragma once
#include <sys/mman.h>

#include <algorithm>

#include "world.h"

namespace {

// Work on one device sees that device's memory alone.
void set_access(int device, int protection) {
    for (auto& [start, region] : world.regions)
        if (region.kind == DEVICE && region.device == device) mprotect((void*)start, whole_pages(region.size), protection);
}

using Goals = std::map<Stream*, size_t>;  // How many of its operations each stream must have run.

void add_goal(Goals& goals, Moment moment) {
    if (moment.passed()) return;
    size_t from = std::max(goals[moment.stream], moment.stream->done);
    goals[moment.stream] = std::max(from, moment.count);
    for (size_t i = from; i < moment.count; i++)
        for (Moment earlier : moment.stream->queue[i - moment.stream->done].after) add_goal(goals, earlier);
}

// Runs what a moment needs and no more, newest first: the legal order that is least like the program's.
void run_until(Moment moment) {
    Goals goals;
    add_goal(goals, moment);
    for (int open_device = -1;;) {
        Stream* chosen = nullptr;
        for (auto [stream, count] : goals) {
            if (stream->done >= count) continue;
            Operation& next = stream->queue.front();
            bool ready = true;
            for (Moment earlier : next.after) ready &= earlier.passed();
            if (ready && (!chosen || (world.schedule == RANDOM ? world.random() % 2 : next.age > chosen->queue.front().age)))
                chosen = stream;
        }
        if (!chosen) return set_access(open_device, PROT_NONE);
        if (auto& work = chosen->queue.front().work) {
            if (open_device != chosen->device) {
                set_access(open_device, PROT_NONE);
                set_access(open_device = chosen->device, PROT_READ | PROT_WRITE);
            }
            world.running_device = chosen->device;
            work();
        }
        chosen->queue.pop_front();
        chosen->done++;
    }
}

void run_everything() {
    for (Stream* stream : world.streams) run_until(stream->end());
}

int enqueue(Stream* stream, std::function<void()> work, std::vector<Moment> after = {}) {
    Stream* null = world.streams[stream->device];  // It orders with every blocking stream of its device.
    for (Stream* other : world.streams)
        if (other != stream && other->device == stream->device && !other->queue.empty() &&
            (stream == null || other == null) && !((stream->flags | other->flags) & NON_BLOCKING))
            after.push_back(other->end());
    stream->queue.push_back({after, work, work ? ++world.clock : SIZE_MAX});
    while (world.schedule == RANDOM && world.random() % 3 == 0) {
        Stream* lucky = world.streams[world.random() % world.streams.size()];
        if (!lucky->queue.empty()) run_until({lucky, lucky->done + 1});
    }
    return OK;
}

}  // namespace
