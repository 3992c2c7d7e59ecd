"""torch's CUDA tensors and the tiny transformers models. The stand-in cannot run torch, so these need a card."""

import pytest

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("needs torch with a CUDA card", allow_module_level=True)

from strata_tiers import Config, Identity, Layout, TieredCache, UsageError
from strata_tiers.engines.transformers import CachedModel
from tests.engines.transformers.test_transformers import continued, never_stopped
from tests.support import models
from tests.support.engine import tokens
from tests.support.models import generate, ids, same_logits, tiny
from tests.support.turns import SMALL

DEVICE = "cuda"


def by_head(dtype, seed):
    """(tokens, heads, width), laid out with the heads outermost."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    raw = torch.randint(0, 256, (4, 3000, 64), dtype=torch.uint8, device=DEVICE, generator=generator)
    return raw.view(dtype).transpose(0, 1)


def same_bytes(one, other):
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def cache_for(rows, **settings):
    layout = Layout({"k": (tuple(rows.shape[1:]), rows.dtype)})
    return TieredCache(Config(block="16KiB", ram="8MiB", **settings), Identity("model"), layout)


@pytest.mark.parametrize("vram", [0, "512KiB"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8], ids=str)
def test_tensors_on_a_side_stream_behind_a_slow_kernel(dtype, vram):
    prompt = tokens(3001)
    with torch.cuda.stream(torch.cuda.Stream()):
        rows = by_head(dtype, 0)
        with cache_for(rows, vram=vram) as cache:
            kv = by_head(dtype, 1)
            out = by_head(dtype, 2)
            torch.cuda._sleep(50_000_000)
            kv.view(torch.uint8).copy_(rows.view(torch.uint8))
            cache.park(prompt[:-1], {"k": kv})
            kv.view(torch.uint8).zero_()
            torch.cuda._sleep(50_000_000)
            assert cache.restore(prompt, {"k": out}).tokens == 3000
            assert same_bytes(out, rows)
            assert cache.park(prompt[:-1], {"k": rows.cpu()}).usage.written_bytes == 0  # The host finds the same keys.


def test_row_numbers_stay_on_the_device():
    rows = by_head(torch.bfloat16, 0)
    out = by_head(torch.bfloat16, 1)[:4]
    with cache_for(rows, resident_tokens=100) as cache, cache.open([]) as sequence:
        sequence.append({"k": rows})
        sequence.read({"k": out}, torch.tensor([2999, 7, 3000, -1], device=DEVICE), check=False)
        assert same_bytes(out[:2], rows[[2999, 7]])
        assert not out[2:].view(torch.uint8).any()


def test_a_refused_call_leaves_a_graph_capture_whole():
    rows = by_head(torch.int8, 0)
    counter = torch.zeros(1, device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    with cache_for(rows) as cache, cache.open([]) as sequence:
        sequence.append({"k": rows})
        with torch.cuda.graph(graph):
            counter += 1
            with pytest.raises(UsageError, match="inside a CUDA graph capture"):
                sequence.read({"k": rows})
            cache.stats()
    graph.replay()
    assert counter.item() == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", models.TINY)
def test_a_tiny_model_goes_on_identically_after_a_restart(directory, kind, stream):
    model = tiny(kind).to(DEVICE)
    config = Config(directory, resident_tokens=64, **SMALL)
    with CachedModel(model, config) as cached:
        turn = cached.restore(ids(260).to(DEVICE))
        first = generate(model, **turn.inputs)
        turn.park(first)
    second = continued({}, first, ids(9, 1).to(DEVICE))
    expected = never_stopped(cached, second, first.cache)
    with CachedModel(model, config) as cached:
        turn = cached.restore(second, stream=stream)
        output = generate(model, **turn.inputs)
        turn.park(output)
    assert turn.restored.tokens == first.sequences.shape[1] - 1
    assert same_logits(output.logits, expected)


def test_a_torch_graph_replays_a_planned_step():
    rows = by_head(torch.int8, 0)
    new = by_head(torch.int8, 1)[:1]
    out = by_head(torch.int8, 2)[:2]
    position = torch.tensor([2900], device=DEVICE)
    graph = torch.cuda.CUDAGraph()
    numbers = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    with cache_for(rows, resident_tokens=16) as cache, cache.open([]) as sequence:
        sequence.append({"k": rows[:2900]})
        with sequence.plan(3000) as plan:
            append = plan.append({"k": new})
            read = plan.read({"k": out}, numbers)
            with torch.cuda.graph(graph):
                new.copy_(rows.index_select(0, position))
                append()
                numbers.copy_(torch.cat([position, position - 50]))
                read()
                position += 1
            seen = []
            for at in range(2900, 3000):
                plan.advance(at)
                graph.replay()
                seen.append(out.clone())
        assert all(same_bytes(found, rows[[at, at - 50]]) for at, found in enumerate(seen, 2900))
        whole = torch.empty_like(rows)
        sequence.read({"k": whole})
        assert same_bytes(whole, rows)


def test_a_restore_by_layer_keeps_an_array_that_the_engine_lets_go_of():
    rows = by_head(torch.int8, 0)
    prompt = tokens(3001)
    with cache_for(rows, vram=0) as cache:
        cache.park(prompt[:-1], {"k": rows})
        out = torch.empty_like(rows)
        torch.cuda._sleep(50_000_000)
        cache.restore(prompt, {"k": out}, by_layer=True)
        del out
        other = torch.zeros_like(rows)  # torch would give it the same memory.
        torch.cuda.synchronize()
        assert not other.any()


@pytest.mark.parametrize("kind", models.TINY)
def test_a_tiny_model_goes_on_identically_while_its_layers_arrive(kind):
    model = tiny(kind).to(DEVICE)
    with CachedModel(model, Config(**SMALL | {"vram": 0})) as cached:
        turn = cached.restore(ids(260).to(DEVICE))
        first = generate(model, **turn.inputs)
        turn.park(first)
        second = continued({}, first, ids(9, 1).to(DEVICE))
        expected = never_stopped(cached, second, first.cache)
        for link in cached.cache._manager._devices.links.values():
            with torch.cuda.stream(torch.cuda.ExternalStream(link.device.ahead_stream)):
                torch.cuda._sleep(500_000_000)
        turn = cached.restore(second)
        output = generate(model, **turn.inputs)
        turn.park(output)
    assert turn.restored.tokens == first.sequences.shape[1] - 1
    assert same_logits(output.logits, expected)
