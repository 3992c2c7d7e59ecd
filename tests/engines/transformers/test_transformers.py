"""`CachedModel` gives the logits of a model that never stopped, and misses when the model or an image differs."""

import copy
import dataclasses
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from strata_tiers import Config, UsageError
from strata_tiers.engines.transformers import CachedModel, StreamingCache
from strata_tiers.transfer.machine import Machine

from ...support import models
from ...support.models import generate, ids, same_logits, tiny
from ...support.second_process import load
from ...support.turns import SMALL


def continued(inputs, output, extra):
    """The inputs of the next turn: all tokens of `output`, and then `extra`."""
    tokens = torch.cat([output.sequences, extra], 1)
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def never_stopped(cached, inputs, cache, count=6):
    """The stock cache object simply goes on. A hybrid's prefill stops where the adapter's does for its checkpoint."""
    unread = inputs["input_ids"][:, int(cache.get_seq_length()) : -1]
    if cached._codec.layout.per_state and unread.numel():
        with torch.no_grad():
            cached.model(unread, cache=cache)
    return generate(cached.model, count, **inputs, cache=cache).logits


def vlm_inputs(processor, *seeds):
    """A question about one picture for each seed."""
    content = []
    for seed in seeds:
        content.append({"type": "text", "text": "Look. "})
        content.append({"type": "image", "image": models.picture(seed)})
    content.append({"type": "text", "text": "What is it?"})
    messages = [{"role": "user", "content": content}]
    inputs = processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    return dict(inputs)


@pytest.fixture(scope="module")
def processor():
    return transformers.AutoProcessor.from_pretrained(models.SMOL_VLM, do_image_splitting=False)


def test_logits_after_a_restart_are_those_of_a_process_that_never_stopped(tmp_path, processor):
    firsts = {models.SMOL_LM: {"input_ids": ids(150)}, models.SMOL_VLM: vlm_inputs(processor, 0)}
    for kind in models.TINY:
        tiny(kind).save_pretrained(tmp_path / kind)
        firsts[str(tmp_path / kind)] = {"input_ids": ids(61)}
    prompts = {}
    expected = {}
    for name, first in firsts.items():
        model = load(name)
        with CachedModel(model, Config(tmp_path / "kv")) as cached:
            turn = cached.restore(first)
            output = generate(model, **turn.inputs)
            turn.park(output)
        second = continued(first, output, ids(7, 1))
        # The stock cache object simply goes on.
        expected[name] = (output.sequences.shape[1] - 1, never_stopped(cached, second, output.cache))
        prompts[name] = first | second
    torch.save(prompts, tmp_path / "prompts.pt")
    subprocess.run([sys.executable, "-m", "tests.support.second_process", tmp_path], check=True)
    for name, (reused, logits) in torch.load(tmp_path / "answers.pt").items():
        expected_reused, expected_logits = expected[name]
        assert reused == expected_reused, name
        assert same_logits(logits, expected_logits), name


@pytest.mark.parametrize("kind", models.TINY)
@pytest.mark.parametrize("length", [3, 8, 22, 41])
def test_every_length_goes_on_identically(directory, kind, length):
    model = tiny(kind, torch.float32)
    with CachedModel(model, Config(directory, **SMALL)) as cached:
        turn = cached.restore(ids(length))
        output = generate(model, 2, **turn.inputs)
        turn.park(output)
        second = continued({}, output, ids(length % 3, 1))
        turn = cached.restore(second)
        assert turn.restored.tokens == length + 1
        assert same_logits(generate(model, 30, **turn.inputs).logits, never_stopped(cached, second, output.cache, 30))


@pytest.mark.parametrize("kind", models.TINY)
def test_streaming_a_context_four_times_the_window_changes_no_logit(directory, kind):
    model = tiny(kind)
    config = Config(directory, resident_tokens=64, **SMALL)
    with CachedModel(model, Config(**SMALL)) as cached:
        stock = generate(model, 20, **cached.restore(ids(260)).inputs)
    second = continued({}, stock, ids(9, 1))
    expected = [stock.logits, never_stopped(cached, second, stock.cache, 20)]
    for prompt, reused, logits in zip((ids(260), second), (0, 279), expected, strict=True):
        with CachedModel(model, config, _machine=Machine(host_vram=True)) as cached:
            turn = cached.restore(prompt, stream=True)
            assert isinstance(turn.inputs["cache"], StreamingCache)
            output = generate(model, 20, **turn.inputs)
            turn.park(output)
            stats = cached.cache.stats()
        assert turn.restored.tokens == reused
        assert same_logits(output.logits, logits)
        assert stats.usage.vram_bytes > 0
        assert stats.usage.ram_bytes > 0


def test_a_hybrid_takes_its_state_before_the_generation_prompt(directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.SMOL_LM)
    model = tiny("qwen3_5_text", vocab_size=len(tokenizer))
    messages = [{"role": "user", "content": "Hello"}]

    def encode(add):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=add, return_dict=True, return_tensors="pt")

    with CachedModel(model, Config(directory, **SMALL), tokenizer=tokenizer) as cached:
        turn = cached.restore(encode(True), system_tokens=10)
        turn.park(generate(model, **turn.inputs))
        before = encode(False)["input_ids"].shape[1]
        messages += [
            {"role": "assistant", "content": "The reply, without its thinking."},
            {"role": "user", "content": "More"},
        ]
        assert cached.restore(encode(True)).restored.tokens == before
        messages[0]["content"] = "Another conversation"
        assert cached.restore(encode(True)).restored.tokens == 10


def test_another_image_keeps_the_prefix_before_it(directory, processor):
    model = load(models.SMOL_VLM)
    with CachedModel(model, Config(directory)) as cached:
        turn = cached.restore(vlm_inputs(processor, 0, 1))
        turn.park(generate(model, 1, **turn.inputs))
        other = vlm_inputs(processor, 0, 2)
        turn = cached.restore(other)
        image_positions = (other["input_ids"][0] == model.config.image_token_id).nonzero()
        second_image = image_positions[64].item()  # An image has 64 tokens.
        assert (turn.restored.tokens, turn.restored.reason) == (second_image, "media")
        assert turn.inputs["pixel_values"].shape[1] == 1
        torch.testing.assert_close(
            generate(model, 1, **turn.inputs).logits, generate(model, 1, **other).logits, atol=1e-3, rtol=0
        )


def test_positions_after_an_image_survive_a_restart(directory):
    tokens = torch.cat([ids(5), torch.full((1, 6), models.IMAGE_TOKEN), ids(9, 1)], 1)
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    inputs = {"input_ids": tokens, "mm_token_type_ids": (tokens == models.IMAGE_TOKEN).int(), **image}
    cold = generate(models.tiny_with_vision(), **inputs).logits
    for reused in (0, 19):
        model = models.tiny_with_vision()
        with CachedModel(model, Config(directory, **SMALL)) as cached:
            turn = cached.restore(inputs)
            assert turn.restored.tokens == reused
            torch.testing.assert_close(generate(model, **turn.inputs).logits, cold, atol=1e-3, rtol=0)
    with CachedModel(model, Config(directory, **SMALL)) as cached:
        assert cached.restore(inputs | {"image_grid_thw": torch.tensor([[1, 6, 4]])}).restored.matched == 5


def reuse(model, directory):
    """Runs one turn of a fixed prompt on the directory, and returns the tokens that it restored."""
    with CachedModel(model, Config(directory, **SMALL)) as cached:
        turn = cached.restore(ids(20))
        turn.park(generate(model, 1, **turn.inputs))
    return turn.restored.tokens


def test_identity_follows_the_weights_and_settings_not_the_name(tmp_path, directory):
    tiny("llama").save_pretrained(tmp_path / "a")
    tiny("llama").save_pretrained(tmp_path / "copy")
    assert [reuse(load(tmp_path / name), directory) for name in ("a", "a", "copy")] == [0, 19, 19]
    edited = load(tmp_path / "a")
    edited.model.layers[0].self_attn.k_proj.weight.data[3, 3] += 1
    assert reuse(edited, directory) == 0
    edited.save_pretrained(tmp_path / "copy")
    assert reuse(load(tmp_path / "copy"), directory) == 0
    assert reuse(load(tmp_path / "a").half(), directory) == 0
    other_rope = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "a", rope_parameters={"rope_type": "default", "rope_theta": 5.0}
    )
    assert reuse(other_rope, directory) == 0


def test_a_large_model_is_sampled_but_an_edit_in_place_still_misses(tmp_path, directory, monkeypatch):
    monkeypatch.setattr("strata_tiers.engines.transformers.weights._WHOLE_MODEL_BYTES", 0)
    tiny("llama", intermediate_size=16384).save_pretrained(tmp_path / "a")
    assert [reuse(load(tmp_path / "a"), directory) for _ in range(2)] == [0, 19]
    edited = load(tmp_path / "a")
    with torch.no_grad():
        edited.model.layers[0].mlp.up_proj.weight[100, 3] += 1
    assert reuse(edited, directory) == 0


def test_what_is_not_understood_is_refused_by_name(monkeypatch):
    class OwnLayer(transformers.cache_utils.DynamicLayer):
        pass

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="OwnLayer"):
        patch.setitem(transformers.cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, "full_attention", OwnLayer)
        CachedModel(tiny("llama"), Config())
    model = tiny("llama")
    model.model.register_forward_hook(lambda _, __, output: setattr(output.cache.layers[0], "secret", 1))
    with pytest.raises(UsageError, match=r"DynamicLayer has attributes .*secret"):
        CachedModel(model, Config())


def test_mistakes_are_named():
    model = tiny("llama")
    with CachedModel(model, Config(**SMALL)) as cached:
        for inputs, message in [
            (torch.cat([ids(5), ids(5)]), "one prompt"),
            ({"input_ids": ids(2), "attention_mask": torch.tensor([[0, 1]])}, "padding"),
            ({"input_ids": ids(2), "pixel_values_videos": torch.ones(1)}, "pixel_values_videos"),
            ([1, 2], "return_tensors"),
        ]:
            with pytest.raises(UsageError, match=message):
                cached.restore(inputs)
        with pytest.raises(UsageError, match="not the result of generate"):
            cached.restore(ids(5)).park(generate(model, input_ids=ids(5)))
        with torch.no_grad():
            model.lm_head.weight += 1
        with pytest.raises(UsageError, match="changed"):
            cached.restore(ids(5))


def with_rows_that_come_when_waited_for(cache, monkeypatch):
    """Plays a card's restore by layer: a part has garbage until `wait_for` names it. Returns the names, in order."""
    restore = cache.restore
    waited = []

    def restore_by_layer(prompt, kv, *arguments, by_layer, **keywords):
        restored = restore(prompt, kv, *arguments, **keywords)
        on_their_way = {name: rows.clone() for name, rows in kv.items()}
        for rows in kv.values():
            rows.fill_(77)

        def wait_for(names):
            waited.extend(names)
            for name in names:
                kv[name].copy_(on_their_way[name])

        return dataclasses.replace(restored, _wait_for=wait_for)

    monkeypatch.setattr(cache, "restore", restore_by_layer)
    return waited


@pytest.mark.parametrize("kind", models.TINY)
def test_each_layer_waits_for_its_own_rows_before_it_uses_them(kind, monkeypatch):
    model = tiny(kind)
    with CachedModel(model, Config(**SMALL)) as cached:
        turn = cached.restore(ids(260))
        first = generate(model, **turn.inputs)
        turn.park(first)
        second = continued({}, first, ids(9, 1))
        expected = never_stopped(cached, second, first.cache)
        waited = with_rows_that_come_when_waited_for(cached.cache, monkeypatch)
        turn = cached.restore(second)
        output = generate(model, **turn.inputs)
        turn.park(output)
    assert same_logits(output.logits, expected)
    assert waited == [name for name in cached._codec.layout.per_token if name != "filler"]
    assert [type(layer) for layer in output.cache.layers] == [type(layer) for layer in first.cache.layers]


def test_later_layers_are_not_waited_for_until_they_are_touched_or_copied(monkeypatch):
    model = tiny("llama")
    with CachedModel(model, Config(**SMALL)) as cached:
        turn = cached.restore(ids(260))
        first = generate(model, **turn.inputs)
        turn.park(first)
        waited = with_rows_that_come_when_waited_for(cached.cache, monkeypatch)
        with cached.restore(first.sequences) as turn:
            assert "1.keys" not in waited
            copied = copy.deepcopy(turn.inputs["cache"])
    assert torch.equal(copied.layers[1].keys, first.cache.layers[1].keys)


def test_a_hybrid_gives_up_the_states_of_edited_questions(run, directory):
    history = ids(100)
    with CachedModel(tiny("qwen3_5_text", torch.float32), Config(directory, checkpoints=4, **SMALL)) as cached:
        for edit in range(1, 9):
            prompt = torch.cat([history, ids(20, edit)], 1)
            turn = cached.restore({"input_ids": prompt}, system_tokens=100, title="One chat")
            assert turn.restored.tokens == (100 if edit > 1 else 0)
            turn.park(generate(cached.model, **turn.inputs))
    assert [row["states"] for row in run("ls", directory)["conversations"]] == [4]
