"""Whatever changes a loaded model's KV is refused, or has entries of its own."""

import pytest

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")

import huggingface_hub

from strata_tiers import Identity, UsageError
from strata_tiers.engines.transformers.revision import loaded_files
from strata_tiers.engines.transformers.weights import model_identity

from ...support.models import generate, ids, tiny
from ...support.second_process import load
from ...support.turns import cached_model, reused, stored_bytes

PROMPT = ids(30)


def llama(kind="llama", **changes):
    return tiny(kind, torch.float32, **changes)


def lora(**more):
    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False, **more
    )


def with_adapters(*names):
    model = peft.get_peft_model(llama(), lora())
    for name in names:
        model.add_adapter(name, lora())
    return model.eval()


def attention(model):
    return model.model.layers[1].self_attn


def halve(_, __, output):
    return output / 2


def double_in_place(_, given):
    given[0].mul_(2)


# Each has a function that changes a model, and the words by which the refusal must name the change.
CHANGES = {
    "in place": (lambda model: attention(model).k_proj.weight.detach().mul_(2), "k_proj.weight"),
    "through data": (lambda model: attention(model).k_proj.weight.data[3, 3].add_(1), "k_proj.weight"),
    "data replaced": (
        lambda model: setattr(attention(model).k_proj.weight, "data", torch.ones(32, 64)),
        "k_proj.weight",
    ),
    "tensor replaced": (
        lambda model: setattr(attention(model).k_proj, "weight", attention(model).v_proj.weight),
        "k_proj",
    ),
    "tensor added": (
        lambda model: setattr(attention(model).k_proj, "bias", torch.nn.Parameter(torch.ones(32))),
        "bias",
    ),
    "module replaced": (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), "act_fn"),
    "forward replaced": (lambda model: setattr(model.model.layers[0].mlp, "forward", torch.sin), "mlp.forward"),
    "buffer": (lambda model: model.model.rotary_emb.inv_freq.data.mul_(0.5), "inv_freq"),
    "setting": (lambda model: setattr(attention(model), "scaling", 2.0), "scaling"),
    "config": (lambda model: setattr(model.config, "num_hidden_layers", 2), "num_hidden_layers"),
    "dtype": (lambda model: model.bfloat16(), "weight"),
    "training": (lambda model: model.train(), "training mode"),
    "hook": (lambda model: model.model.layers[0].register_forward_hook(halve), "hook halve"),
    "hook in place": (lambda model: model.model.layers[0].register_forward_pre_hook(double_in_place), "hook double"),
    "merged": (lambda model: peft.get_peft_model(model, lora()).merge_and_unload().eval(), "k_proj.weight"),
}


@pytest.mark.parametrize("when", ["before restore", "before generate", "before park"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_by_name_and_nothing_of_it_is_parked(directory, change, when):
    model = llama()
    apply, name = CHANGES[change]
    if when == "before park" and change.startswith("hook"):
        pytest.skip("a hook that never ran has changed nothing")
    with cached_model(model, directory) as cached, pytest.raises(UsageError, match=name):
        if when == "before restore":
            apply(model)
        turn = cached.restore(PROMPT)
        if when == "before generate":
            apply(model)
        output = generate(model, **turn.inputs)
        assert when == "before park", "it was not refused before the output"
        apply(model)
        turn.park(output)
    with cached_model(llama(), directory) as cached:
        assert reused(cached, PROMPT) == 0


def test_generate_goes_on_without_the_cache_until_a_change_is_undone():
    model = llama()
    with cached_model(model) as cached:
        reused(cached, PROMPT)
        with model.model.layers[0].register_forward_hook(halve):
            assert [reused(cached, PROMPT) for _ in range(2)] == [0, 0]
        assert reused(cached, PROMPT) == 29
        attention(model).k_proj.weight.data *= 2
        assert reused(cached, PROMPT) == 0
        attention(model).k_proj.weight.data /= 2
        assert reused(cached, PROMPT) == 29


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_an_edit_that_the_sample_misses_is_found_before_a_turn_is_parked(directory, monkeypatch, kind):
    monkeypatch.setattr("strata_tiers.engines.transformers.snapshot._WHOLE_MODEL_BYTES", 0)
    model = llama(kind)
    with cached_model(model, directory) as cached:
        attention(model).k_proj.weight.data[3, 3] += 1
        turn = cached.restore(PROMPT)
        with pytest.raises(UsageError, match=r"k_proj\.weight changed"):
            turn.park(generate(model, **turn.inputs))
        with pytest.raises(UsageError, match=r"k_proj\.weight changed"):
            cached.restore(PROMPT)
    with cached_model(llama(kind), directory) as cached:
        assert reused(cached, PROMPT) == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hooks_that_only_look_or_come_after_the_kv_are_fine(mode):
    model = llama()
    calls = []

    def only_look(module, inputs, output):
        calls.append(1)
        return output

    with cached_model(model) as cached, mode():
        handle = model.model.layers[0].register_forward_hook(only_look)
        model.lm_head.register_forward_hook(halve)
        assert [reused(cached, PROMPT) for _ in range(2)] == [0, 29]
        handle.remove()
        calls.clear()
        assert reused(cached, PROMPT) == 29
        assert calls == []


def test_a_hook_that_was_there_first_needs_an_identity_of_the_callers():
    model = llama()
    model.model.layers[0].register_forward_hook(halve)
    with cached_model(model) as cached, pytest.raises(UsageError, match="hook halve"):
        cached.restore(PROMPT)
    with cached_model(model, identity=Identity("halved")) as cached:
        assert [reused(cached, PROMPT) for _ in range(2)] == [0, 29]


def test_a_hook_that_acts_only_later_stops_the_turn():
    model = llama()
    with cached_model(model) as cached:
        model.model.layers[0].register_forward_hook(lambda _, __, output: output / 2 if output.shape[1] == 1 else None)
        with pytest.raises(UsageError, match="forward hook"):
            generate(cached, input_ids=PROMPT)
        assert stored_bytes(cached) == 0


@pytest.mark.parametrize("identity", [None, Identity("mine")], ids=["derived", "given"])
def test_each_setting_of_the_adapters_has_entries_of_its_own(directory, identity):
    model = with_adapters("other")
    with cached_model(model, directory, identity=identity) as cached:
        for hit in (0, 29):
            for name in ("default", "other"):
                model.set_adapter(name)
                assert reused(cached, PROMPT) == hit
            with model.disable_adapter():
                assert reused(cached, PROMPT, "turn") == hit
            model.add_adapter(f"merely loaded {hit}", lora())
            model.eval()


def test_an_adapters_entries_are_found_whichever_was_active_at_the_start(directory):
    model = with_adapters("other")
    with cached_model(model, directory) as cached:
        model.set_adapter("other")
        reused(cached, PROMPT)
    with cached_model(model, directory) as cached:
        assert reused(cached, PROMPT) == 29


def test_adapters_may_be_loaded_swapped_reloaded_and_rescaled(tmp_path):
    for seed in (1, 2):
        base = llama()
        torch.manual_seed(seed)
        peft.get_peft_model(base, lora()).save_pretrained(tmp_path / str(seed))
    one = str(tmp_path / "1")
    two = str(tmp_path / "2")
    model = llama()

    def scalings(layer):
        return model.model.layers[layer].self_attn.k_proj.scaling

    def reload_the_first():
        model.delete_adapter("default")
        model.load_adapter(one, adapter_name="default")

    def rescale_the_next_layer_instead():
        scalings(0).update(default=2.0)
        scalings(1).update(default=5.0)

    with cached_model(model) as cached:
        for change, hit in [
            (lambda: None, 0),
            (lambda: model.load_adapter(one, adapter_name="default"), 0),
            (lambda: model.load_adapter(two, adapter_name="default", hotswap=True), 0),
            (reload_the_first, 29),
            (lambda: scalings(0).update(default=5.0), 0),
            (rescale_the_next_layer_instead, 0),
            (model.disable_adapters, 29),
        ]:
            change()
            model.eval()
            assert [reused(cached, PROMPT, "turn") for _ in range(2)] == [hit, 29]


def test_a_switch_within_a_turn_or_for_one_request_is_not_parked():
    model = with_adapters("other")
    with cached_model(model) as cached:
        turn = cached.restore(PROMPT)
        with pytest.raises(UsageError, match="adapters changed during the turn"), model.disable_adapter():
            generate(model, **turn.inputs)
        with pytest.raises(UsageError, match="adapter_names"):
            generate(model, **cached.restore(PROMPT).inputs, adapter_names=["other"])
        assert torch.equal(
            generate(model, input_ids=PROMPT).sequences, generate(with_adapters(), input_ids=PROMPT).sequences
        )
        assert reused(cached, PROMPT, adapter_names=["other"]) == 0

        def switch(tokens, scores):
            model.set_adapter("other")
            return scores

        with pytest.raises(UsageError, match="adapters changed during the turn"):
            generate(cached, input_ids=PROMPT, logits_processor=[switch])
        assert stored_bytes(cached) == 0


TARGETS = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj", "v_proj"]}


@pytest.mark.parametrize(
    "config",
    [
        lora(use_dora=True),
        lora(use_rslora=True, modules_to_save=["input_layernorm"]),
        peft.IA3Config(**TARGETS, feedforward_modules=[], init_ia3_weights=False),
        peft.LoHaConfig(**TARGETS, init_weights=False),
        peft.LoKrConfig(**TARGETS, init_weights=False),
        peft.OFTConfig(**TARGETS, init_weights=False),
    ],
    ids=["dora", "rslora", "ia3", "loha", "lokr", "oft"],
)
def test_the_safe_kinds_of_adapter_work(config):
    model = peft.get_peft_model(llama(), config).eval()
    with cached_model(model) as cached:
        assert [reused(cached, PROMPT, "turn") for _ in range(2)] == [0, 29]
        with model.disable_adapter():
            assert reused(cached, PROMPT, "turn") == 0


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PREFIX_TUNING"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), "PROMPT_TUNING"),
        (lora(alora_invocation_tokens=[5, 6]), "alora_invocation_tokens"),
    ],
    ids=["prefix", "prompt", "activated"],
)
def test_other_kinds_are_refused(config, name):
    with pytest.raises(UsageError, match=name):
        cached_model(peft.get_peft_model(llama(), config).eval())


def test_only_an_unusual_model_gets_more_in_its_identity():
    released = {"engine", "config", "attention", "adapters"}
    assert model_identity(llama()).settings.keys() == released
    assert model_identity(with_adapters("other")).settings.keys() == released
    assert model_identity(tiny("qwen3_5_text")).settings.keys() == model_identity(tiny("gemma3_text")).settings.keys()
    for change, field in (("buffer", "rope"), ("forward replaced", "patched")):
        model = llama()
        apply, _ = CHANGES[change]
        apply(model)
        assert model_identity(model).settings.keys() - released == {field}


def test_the_files_are_those_of_the_revision_that_was_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    folders = [tmp_path / "models--team--model/snapshots" / name for name in ("aaaa", "bbbb", "cccc")]
    for index, folder in enumerate(folders):
        model = llama()
        attention(model).v_proj.weight.data[3, 3] += index
        model.save_pretrained(folder)
    for folder in folders:
        assert loaded_files("team/model", load(folder)) == [folder / "model.safetensors"]
    assert loaded_files("team/model", tiny("llama", seed=5)) == []
