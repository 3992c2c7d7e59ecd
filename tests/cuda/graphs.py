"""An engine that decodes from a CUDA graph, for the tests of plans."""

import cupy
import numpy as np

from strata_tiers.stress import synthetic
from strata_tiers.stress.devices import CudaArrays


def captured(stream, launches):
    """Captures the launches as a graph, in the strictest mode: a wait or an allocation would ruin the capture."""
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
        self.layout = layout
        self.sequence = sequence
        self.arrays = CudaArrays(layout)
        self.plan = sequence.plan(max_tokens)
        room_tokens = room_tokens or max_tokens
        self.new = self._blank(lambda part: -(-step_tokens // part.every))  # Rounded up.
        self.picked = self._blank(lambda part: 4)
        self.before = self._blank(lambda part: room_tokens // part.every)
        self.after = self._blank(lambda part: room_tokens // part.every)
        self.numbers = {name: self.arrays.empty(name, (4,), "int64") for name in layout.per_token}
        launches = {}
        for name, part in layout.per_token.items():
            on_its_card = launches.setdefault(part.stage or 0, [])
            on_its_card.append(self.plan.read({name: self.before[name]}))
            on_its_card.append(self.plan.append({name: self.new[name]}))
            on_its_card.append(self.plan.read({name: self.after[name]}))
            on_its_card.append(self.plan.read({name: self.picked[name]}, self.numbers[name]))
            self.arrays.fill(self.numbers[name], np.zeros(4, np.int64))
        self._graphs = {}
        for card, own in launches.items():
            with cupy.cuda.Device(card):
                self._graphs[card] = captured(cupy.cuda.get_current_stream(), own)

    def _blank(self, rows_of):
        """An array of zeros on the device for each part, with `rows_of(part)` rows."""
        parts = self.layout.per_token.items()
        return self.arrays.put({name: np.zeros((rows_of(part), *part.shape), part.dtype) for name, part in parts})

    def replay(self):
        for card, graph in self._graphs.items():
            with cupy.cuda.Device(card):
                graph.launch()

    def step(self, hashes, start, end, numbers=(0, 1, 2, 3)):
        """Queues the step that appends the tokens from `start` to `end`, and does not wait for it."""
        for name, rows in synthetic.rows(self.layout, hashes, start, end).items():
            self.arrays.fill(self.new[name], rows)
            self.arrays.fill(self.numbers[name], np.array(numbers))
        self.plan.advance(start, end - start)
        self.replay()

    def assert_read(self, hashes, start, end, numbers=(0, 1, 2, 3)):
        """Asserts that the three reads of the latest step gave the right rows."""
        before = self.arrays.get(self.before)
        after = self.arrays.get(self.after)
        picked = self.arrays.get(self.picked)
        for name, rows in synthetic.rows(self.layout, hashes, 0, end).items():
            old = start // self.layout.per_token[name].every
            assert synthetic.same_bytes(before[name][:old], rows[:old])
            assert synthetic.same_bytes(after[name][: len(rows)], rows)
            for found, number in zip(picked[name], numbers, strict=True):
                if 0 <= number < len(rows):
                    assert found.tobytes() == rows[number].tobytes()
                else:
                    assert found.tobytes() == bytes(found.nbytes)
