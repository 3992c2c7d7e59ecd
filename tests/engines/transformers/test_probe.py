"""A model is cached only if an experiment shows that it can be. `make families` tries them all."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from strata_tiers import UsageError

from ...support.models import generate, ids, tiny
from ...support.turns import cached_model, reused
from . import families


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("mamba", "in two pieces"),
        ("jamba", "in two pieces"),
        ("moshi", "past its sliding window"),
        ("minimax", "DynamicCache"),
    ],
)
def test_a_model_that_cannot_continue_a_prefix_is_refused(kind, message, dtype):
    with pytest.raises(UsageError, match=message):
        cached_model(families.shrunk(kind).to(dtype))


def test_a_model_that_attends_both_ways_is_refused():
    with pytest.raises(UsageError, match="depend on the tokens that follow"):
        cached_model(tiny("llama", is_causal=False))


def test_token_types_are_refused_where_even_zeros_change_the_kv():
    with cached_model(families.shrunk("gpt2")) as cached:
        assert [reused(cached, ids(20)) for _ in range(2)] == [0, 19]
        assert reused(cached, {"input_ids": ids(20), "token_type_ids": torch.zeros(1, 20).long()}) == 0


@pytest.mark.parametrize("kind", ["falcon_h1", "mamba2", "bamba"])
def test_state_space_models_that_can_continue_are_cached(directory, kind):
    model = families.shrunk(kind)
    assert families.conversation(model, directory) == families.CACHED
    with cached_model(model) as cached:
        assert [reused(cached, ids(30), stream=True) for _ in range(2)] == [0, 29]


@pytest.mark.parametrize(
    ("rope", "stable"),
    [
        ({"rope_type": "dynamic", "factor": 4.0}, 39),
        (
            {
                "rope_type": "longrope",
                "factor": 1.0,
                "short_factor": [1.0] * 8,
                "long_factor": [3.0] * 8,
                "original_max_position_embeddings": 32,
            },
            32,
        ),
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_changes_with_the_length_is_cached_below_that_length(rope, stable):
    model = tiny("llama", torch.float32, max_position_embeddings=40, rope_parameters=rope | {"rope_theta": 1e4})
    with cached_model(model) as cached:
        assert [reused(cached, ids(stable - 2)) for _ in range(2)] == [0, stable - 3]  # Each reply crosses it.
        longer = generate(model, input_ids=ids(stable - 2)).sequences
        with pytest.raises(UsageError, match=f"past {stable} tokens"):
            cached.restore(longer)
        generate(cached, input_ids=longer)
        assert cached.cache.stats().usage.tokens_restored == stable - 3
        assert reused(cached, longer[:, :stable]) == stable - 1
        assert max(entry.position for entry in cached.cache._manager._shared.tree.entries.values()) == stable


def test_a_model_that_drops_its_cache_at_that_length_or_uses_none_gives_its_own_answer():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 1e4}
    config = transformers.Phi3Config(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=0,
        eos_token_id=1,
        max_position_embeddings=64,
        original_max_position_embeddings=32,
        rope_parameters=rope,
        initializer_range=0.2,
    )
    with cached_model(transformers.Phi3ForCausalLM(config).eval()) as cached:
        assert [reused(cached, ids(30)) for _ in range(2)] == [0, 29]
        assert reused(cached, ids(30), use_cache=False) == 0
    dynamic_rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny("llama", max_position_embeddings=33, rope_parameters=dynamic_rope)
    with cached_model(model) as cached, pytest.raises(UsageError, match="past 32 tokens"):
        generate(model, **cached.restore(ids(30)).inputs, use_cache=False)
