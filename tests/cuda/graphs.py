"""An engine that decodes from a CUDA graph, for the tests of plans."""

import cupy
import numpy as np

from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays


def captured(stream, launches):
    """The strictest mode: a wait or an allocation inside would ruin the capture."""
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        for launch in launches:
            launch()
    finally:
        graph = stream.end_capture()
    return graph


class GraphEngine:
    """Each step appends to every part, and reads it three times: whole before the append, and after it both whole
    and by numbers. Each card has a graph of its own. Use it inside `CudaArrays(layout).streams()`."""

    def __init__(self, layout, sequence, max_tokens, step_tokens=1, room_tokens=None):
        self.layout, self.sequence, self.arrays = layout, sequence, CudaArrays(layout)
        self.plan, room_tokens = sequence.plan(max_tokens), room_tokens or max_tokens
        self.new, self.picked = self._blank(lambda part: -(-step_tokens // part.every)), self._blank(lambda part: 4)
        self.before, self.after = (self._blank(lambda part: room_tokens // part.every) for _ in range(2))
        self.numbers = {name: self.arrays.empty(name, (4,), "int64") for name in layout.per_token}
        launches = {}
        for name, part in layout.per_token.items():
            launches.setdefault(part.stage or 0, []).extend([
                self.plan.read({name: self.before[name]}),
                self.plan.append({name: self.new[name]}),
                self.plan.read({name: self.after[name]}),
                self.plan.read({name: self.picked[name]}, self.numbers[name]),
            ])  # fmt: skip
            self.arrays.fill(self.numbers[name], np.zeros(4, np.int64))
        self._graphs = {}
        for card, own in launches.items():
            with cupy.cuda.Device(card):
                self._graphs[card] = captured(cupy.cuda.get_current_stream(), own)

    def _blank(self, rows_of):
        parts = self.layout.per_token.items()
        return self.arrays.put({name: np.zeros((rows_of(part), *part.shape), part.dtype) for name, part in parts})

    def replay(self):
        for card, graph in self._graphs.items():
            with cupy.cuda.Device(card):
                graph.launch()

    def step(self, hashes, start, end, numbers=(0, 1, 2, 3)):
        """Only queues its work."""
        for name, rows in synthetic.rows(self.layout, hashes, start, end).items():
            self.arrays.fill(self.new[name], rows)
            self.arrays.fill(self.numbers[name], np.array(numbers))
        self.plan.advance(start, end - start)
        self.replay()

    def assert_read(self, hashes, start, end, numbers=(0, 1, 2, 3)):
        before, after, picked = map(self.arrays.get, (self.before, self.after, self.picked))
        for name, rows in synthetic.rows(self.layout, hashes, 0, end).items():
            old = start // self.layout.per_token[name].every
            assert synthetic.same_bytes(before[name][:old], rows[:old])
            assert synthetic.same_bytes(after[name][: len(rows)], rows)
            for found, number in zip(picked[name], numbers, strict=True):
                assert found.tobytes() == (rows[number].tobytes() if 0 <= number < len(rows) else bytes(found.nbytes))
