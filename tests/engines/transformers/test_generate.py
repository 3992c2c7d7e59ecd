"""`cached.generate`, and the watch on what goes through the model in a turn."""

import copy
import gc
import logging

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from strata_tiers import Config, UsageError
from strata_tiers.engines.transformers import CachedModel

from ...support import models
from ...support.models import generate, ids, tiny
from ...support.turns import SMALL, cached_model, reused, stored_bytes

ROUTES = pytest.mark.parametrize("route", ["generate", "turn"])


@pytest.fixture
def cached():
    with cached_model(tiny("llama", torch.float32)) as cached:
        yield cached


def test_it_takes_what_generate_takes(cached):
    config = transformers.GenerationConfig(max_new_tokens=4, min_new_tokens=4, pad_token_id=0)
    expected = cached.model.generate(ids(20), config)
    for arguments, keywords in [
        ((ids(20), config), {}),
        ((ids(20), config, transformers.LogitsProcessorList()), {"attention_mask": None}),
        ((), {"inputs": ids(20), "generation_config": config, "salt": None}),
        ((), {"input_ids": ids(20), "max_new_tokens": 4, "min_new_tokens": 4, "prefill_chunk_size": 7}),
        ((ids(20),), {"max_new_tokens": 4, "min_new_tokens": 4, "use_cache": False, "stream": True}),
    ]:
        assert torch.equal(cached.generate(*arguments, **keywords), expected)
    assert cached.cache.stats().usage.tokens_restored == 4 * 19  # Each call but the first, and all but one token.


def test_a_conversation_goes_on_at_another_machine(tmp_path):
    pytest.importorskip("obstore")
    model = tiny("llama", torch.float32)
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    for name in ("one", "two"):
        config = Config(tmp_path / name, remote=(tmp_path / "bucket").as_uri(), remote_min_tokens=1, **SMALL)
        with CachedModel(model, config) as cached:
            assert torch.equal(cached.generate(ids(50), **options), model.generate(ids(50), **options))
            usage = cached.cache.stats().usage
    assert usage.tokens_restored == 49
    assert usage.remote_bytes


def test_sampling_draws_the_same_tokens(cached):
    outputs = []
    for model in (cached.model, cached, cached):
        torch.manual_seed(3)
        outputs.append(model.generate(ids(20), do_sample=True, max_new_tokens=8).tolist())
    plain, on_a_miss, on_a_hit = outputs
    assert on_a_miss == plain
    assert on_a_hit == plain


@pytest.mark.parametrize("way", ["as the model", "in place of generate"])
def test_it_works_under_pipeline(way):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL_LM)
    model = tiny("llama", torch.float32, vocab_size=len(tokenizer))
    chat = [{"role": "user", "content": "Hello"}]
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)(chat, **options)
    for _ in range(2):  # The second finds the first's `generate` on the model.
        with cached_model(model) as cached:
            if way == "in place of generate":
                model.generate = cached.generate
            given = cached if way == "as the model" else model
            pipe = transformers.pipeline("text-generation", model=given, tokenizer=tokenizer)
            assert [pipe(chat, **options) for _ in range(2)] == [expected] * 2
            assert cached.cache.stats().usage.tokens_restored > 20


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"input_ids": torch.cat([ids(20), ids(20, 1)])}, "one prompt"),
        ({"num_beams": 2}, "beam_search"),
        ({"attention_mask": (torch.arange(20) > 2).long()[None]}, "has padding"),
        ({"input_ids": torch.cat([torch.zeros(1, 3).long(), ids(20)], 1)}, "padding token"),
        ({"pad_token_id": int(ids(20)[0, 4])}, "padding token"),
        ({"position_ids": torch.arange(20)[None] * 2}, "position_ids"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"cache_implementation": "static"}, "cache_implementation"),
    ],
    ids=str,
)
def test_what_cannot_be_cached_runs_without_and_says_so_once(cached, caplog, options, reason):
    reused(cached, ids(20))
    stored = stored_bytes(cached)
    options = {"input_ids": ids(20), "max_new_tokens": 4} | options
    with caplog.at_level(logging.WARNING, "strata_tiers"):
        for _ in range(2):
            assert torch.equal(cached.generate(**options), cached.model.generate(**options))
    (said,) = (record.message for record in caplog.records if record.name == "strata_tiers")
    assert reason in said
    assert stored_bytes(cached) == stored
    assert cached.cache.stats().usage.tokens_restored == 0


@ROUTES
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_drafts_work_after_a_hit_and_only_accepted_ones_are_parked(kind, drafts, route):
    model = tiny(kind, torch.float32)
    if drafts == "lookup":
        options = {"prompt_lookup_num_tokens": 3}
    else:
        options = {"assistant_model": tiny("llama", torch.float32, 1)}
    prompt = torch.cat([ids(15)] * 3, 1)
    with cached_model(model) as cached:
        assert [reused(cached, prompt, route, **options) for _ in range(2)] == [0, 44]
        longer = torch.cat([generate(model, input_ids=prompt).sequences, ids(5, 1)], 1)
        assert reused(cached, longer, route, **options) == 50


@ROUTES
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}], ids=str)
def test_an_image_may_be_restored_or_new(route, options):
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    tokens = torch.cat([ids(5), torch.full((1, 6), models.IMAGE_TOKEN), ids(9, 1)], 1)
    inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == models.IMAGE_TOKEN).int(), **image}
    with cached_model(models.tiny_with_vision()) as cached:
        reused(cached, ids(5))
        assert [reused(cached, inputs, route, **options) for _ in range(2)] == [4, 19]


@ROUTES
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_config_saved_with_use_cache_off_works(kind, route):
    with cached_model(tiny(kind, torch.float32, use_cache=False)) as cached:
        assert not cached.model.generation_config.use_cache
        assert [reused(cached, ids(30), route) for _ in range(2)] == [0, 29]
        assert reused(cached, ids(30), route, use_cache=True) == 29


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_beams": 2}, "no beams"),
        ({"do_sample": True, "num_return_sequences": 2}, "no beams"),
        ({"input_ids": torch.cat([ids(20), ids(10, 2)], 1)}, "do not continue"),
        ({"position_ids": torch.arange(1, 31)[None]}, "do not continue"),
        ({"attention_mask": (torch.arange(30) > 2).long()[None]}, "padding"),
        ({"is_causal": False}, "is_causal"),
    ],
    ids=str,
)
def test_a_step_that_does_not_continue_the_cache_is_stopped_and_nothing_is_parked(cached, changes, message):
    reused(cached, ids(20))
    stored = stored_bytes(cached)
    turn = cached.restore(torch.cat([ids(20), ids(10, 1)], 1))
    with pytest.raises(UsageError, match=message):
        cached.model.generate(**turn.inputs | changes, max_new_tokens=2)
    assert turn.park() is None
    assert stored_bytes(cached) == stored


@pytest.mark.parametrize("first_reply", [1, 2, 6, 45])
@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}], ids=str)
def test_a_second_generate_on_one_turn_is_stopped(cached, first_reply, options):
    turn = cached.restore(ids(20))
    generate(cached.model, first_reply, **turn.inputs)
    with pytest.raises(UsageError, match="runs `generate` once"):
        generate(cached.model, **turn.inputs, **options)


def test_rows_that_did_not_go_through_the_model_are_not_parked(cached):
    turn = cached.restore(ids(20))
    output = generate(cached.model, 1, **turn.inputs)
    cached.model.model(ids(1, 5), cache=turn.inputs["cache"])
    with pytest.raises(UsageError, match="not the result of generate"):
        turn.park(output)
    turn = cached.restore(ids(20))
    output = generate(cached.model, **turn.inputs).sequences
    output[0, 22] += 1
    with pytest.raises(UsageError, match="not the result of generate"):
        turn.park(output)
    assert stored_bytes(cached) == 0


def test_an_interrupt_keeps_the_prompt(cached):
    def interrupt(tokens, scores, **_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached.generate(ids(20), stopping_criteria=[interrupt], max_new_tokens=5)
    assert reused(cached, ids(20)) == 19


def test_turns_do_not_disturb_one_another_and_leave_no_hook(cached):
    turns = [cached.restore(ids(20, seed)) for seed in range(3)]
    copy.deepcopy(cached.model)
    assert reused(cached, ids(20, 9), guidance_scale=1.5) == 0
    for turn in turns[:2]:
        turn.park(generate(cached.model, **turn.inputs))
    del turns, turn
    gc.collect()
    assert not cached.model._forward_pre_hooks
    assert not cached.model._forward_hooks
    assert [reused(cached, ids(20, seed)) for seed in range(3)] == [19, 19, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_nans_are_not_parked(kind, stream, caplog):
    model = tiny(kind, torch.float32)
    poison = 245
    model.get_input_embeddings().weight.data[poison] = float("nan")
    with cached_model(model) as cached:
        reused(cached, ids(20))
        stored = stored_bytes(cached)
        cached.generate(torch.cat([ids(20), torch.tensor([[poison]]), ids(9, 1)], 1), max_new_tokens=2, stream=stream)
        assert stored_bytes(cached) == stored
        assert "computed NaNs" in caplog.text
        assert reused(cached, ids(20)) == 19


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_shared_system_prompt_is_reused_unasked(kind):
    with cached_model(tiny(kind, torch.float32)) as cached:
        prompts = [torch.cat([ids(100), ids(8, seed)], 1) for seed in range(1, 5)]
        assert [reused(cached, prompt) for prompt in prompts] == [0, 0, 100, 100]


@pytest.mark.parametrize("option", [False, True], ids=["as probed", "lengthened by an option"])
def test_a_generation_prompt_of_any_length_is_found(option):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL_LM)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{m.role}} {{m.content}}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ ' think' * 40 }}"
        "{{ ' more' * 50 if more else '' }}{% endif %}"
    )
    messages = [{"role": "user", "content": "tide " * 20}]

    def encode(add):
        return dict(
            tokenizer.apply_chat_template(messages, add_generation_prompt=add, return_tensors="pt", more=option)
        )

    model = tiny("gemma3_text", torch.float32, vocab_size=len(tokenizer))
    with cached_model(model, tokenizer=tokenizer) as cached:
        reused(cached, encode(True))
        before = encode(False)["input_ids"].shape[1]
        messages += [{"role": "assistant", "content": "Noted."}, {"role": "user", "content": "More"}]
        assert reused(cached, encode(True)) == before
