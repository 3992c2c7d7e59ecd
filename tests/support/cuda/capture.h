// Stream capture, by the rules of the CUDA programming guide.
//
// Work that is sent to a capturing stream does not run. It becomes a node of a graph, with its arguments as they are
// at that moment. A call that the rules forbid fails, and it also ruins the capture, whose end then fails too.
#pragma once
#include <algorithm>
#include <thread>

#include "scheduler.h"

namespace {

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Node {
    Nodes after;
    std::function<void()> work;
};
using Graph = std::vector<Node>;

struct Capture {
    Stream* origin;
    int mode;
    std::thread::id thread = std::this_thread::get_id();
    Graph nodes;
    bool is_ruined = false, has_ended = false;
};

int ruin(Capture* capture, Error error) {
    capture->is_ruined = true;
    return fail(error);
}

// For the calls that CUDA names "potentially unsafe": those that allocate, free, query or wait. A strict capture
// forbids them to its own thread, and a global one forbids them to every thread.
int refuse_unsafe_call() {
    for (Stream* stream : world.streams) {
        Capture* capture = stream->capture;
        if (!capture || capture->mode == RELAXED) continue;
        if (capture->mode == GLOBAL || capture->thread == std::this_thread::get_id()) return ruin(capture, CAPTURE_UNSUPPORTED);
    }
    return OK;
}

// The default stream waits for every blocking stream of its device, and captured work cannot be waited for.
int refuse_default_stream(Stream* stream) {
    if (stream != world.streams[stream->device]) return OK;
    for (Stream* other : world.streams)
        if (other->capture && other->device == stream->device && !(other->flags & NON_BLOCKING))
            return ruin(other->capture, CAPTURE_IMPLICIT);
    return OK;
}

// Queues work on a stream, or adds it to the graph that the stream is capturing.
int submit(Stream* stream, std::function<void()> work) {
    if (int error = refuse_default_stream(stream)) return error;
    Capture* capture = stream->capture;
    if (!capture) return enqueue(stream, work);
    if (capture->is_ruined) return fail(CAPTURE_INVALIDATED);
    capture->nodes.push_back({stream->captured, work});
    stream->captured.insert(capture->nodes.size() - 1);
    return OK;
}

// A stream that waits for a captured event joins that capture. No wait may cross a capture's edge the other way.
int wait_in_capture(Stream* stream, const Event& event) {
    if (!event.capture) return event.moment.stream ? ruin(stream->capture, CAPTURE_ISOLATION) : OK;
    if (event.capture->has_ended) return fail(INVALID_VALUE);
    if (stream->capture && stream->capture != event.capture) return ruin(stream->capture, CAPTURE_MERGE);
    stream->capture = event.capture;
    stream->captured.insert(event.captured.begin(), event.captured.end());
    return OK;
}

int begin_capture(Stream* stream, int mode) {
    if (stream == world.streams[stream->device]) return fail(CAPTURE_UNSUPPORTED);
    if (stream->capture) return fail(ILLEGAL_STATE);
    stream->capture = new Capture{stream, mode};  // Never freed, because events go on naming it.
    return OK;
}

int end_capture(Stream* stream, Graph** graph) {
    Capture* capture = stream->capture;
    *graph = nullptr;
    if (!capture) return fail(ILLEGAL_STATE);
    if (capture->origin != stream) return ruin(capture, CAPTURE_UNMATCHED);
    const bool is_joined = stream->captured.size() == capture->nodes.size();
    for (Stream* each : world.streams)
        if (each->capture == capture) each->capture = nullptr, each->captured.clear();
    capture->has_ended = true;
    if (capture->mode != RELAXED && capture->thread != std::this_thread::get_id()) return fail(CAPTURE_WRONG_THREAD);
    if (capture->is_ruined) return fail(CAPTURE_INVALIDATED);
    if (!is_joined) return fail(CAPTURE_UNJOINED);
    *graph = new Graph(std::move(capture->nodes));
    return OK;
}

// Of the nodes that may run, the newest goes first, so that a missing wait between two branches shows.
void replay(const Graph& graph) {
    for (Nodes done; done.size() < graph.size();) {
        size_t next = graph.size() - 1;
        while (done.count(next) || !std::ranges::includes(done, graph[next].after)) next--;
        graph[next].work();
        done.insert(next);
    }
}

}  // namespace
