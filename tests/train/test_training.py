"""The loop, the optimizer and the choice of device, in one process."""

import math

import pytest
import torch
from helpers import CPU, TINY, jolted_run, metrics, one_step, python, random_model, settings_of, tiny_run, train
from pytest import approx
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode

from nanochat.checkpoint import catalog, checkpoint
from nanochat.common import runtime
from nanochat.common.errors import UserError
from nanochat.common.runtime import Runtime
from nanochat.model import backends, matmul, speedups
from nanochat.model.attention import attend
from nanochat.objectives.language_model import LanguageModel
from nanochat.objectives.noise import Noise
from nanochat.train import loop, updates
from nanochat.train.optimizer import LearningRates, Optimizer, Schedule
from nanochat.train.plan import make_plan, row_flops
from nanochat.train.step import LossScale, StepResult

EACH_OBJECTIVE = pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
RATES = LearningRates(0.01, 0.01, 0.01, 0.01)
SCHEDULE = Schedule(1.0, 0.9, 0.1)
ROWS = torch.randint(11, (4, 17), generator=torch.Generator().manual_seed(0))


def weights_of(tag):
    return torch.load(catalog.find(tag).model_path)


def token_losses(model, batch):
    """(B, T): each position's part of the loss, taken one position at a time."""
    only_one = torch.eye(batch.weights.numel()).view(-1, *batch.weights.shape)
    losses = [model.loss(batch._replace(weights=batch.weights * mask)) for mask in only_one]
    return torch.stack(losses).view_as(batch.weights)


@EACH_OBJECTIVE
def test_a_run_learns_logs_and_saves(small, name, capsys):
    flags = ["--num-iterations=40", "--matrix-lr=0.5", "--unembedding-lr=0.2", "--eval-every=25", "--save-every=20"]
    flags += ["--core-metric-every=100", "--core-metric-max-per-task=2", "--sample-every=100"]
    train(f"--objective={name}", *flags)
    saved = catalog.find()
    lines = metrics(small, saved.tag)
    assert (saved.tag, saved.objective) == ("d2" if name == "ar" else f"{name}-d2", name)
    assert checkpoint.saved_steps(saved.folder) == [20, 40] and [line["step"] for line in lines] == list(range(41))
    assert [line["step"] for line in lines if "val/bpb" in line] == [0, 25, 40]
    assert saved.meta["val_bpb"] == lines[40]["val/bpb"] < 0.85 * lines[0]["val/bpb"]
    assert lines[0].keys() >= {
        f"train/{key}" for key in ["loss", "loss_step", "lrm", "dt", "tok_per_sec", "mfu", "epoch"]
    }
    assert lines[40].keys() >= {"core_metric", "centered_results", "total_training_flops", "total_training_time"}
    assert saved.meta["format_version"] == (2 if saved.objective == "block" else 1)
    assert 0.05 < saved.meta["epochs"] < 0.2
    out = capsys.readouterr().out
    assert "The capital of France is" in out and ("≤" in out) == (name != "ar") and "CORE" not in out


def test_the_mask_has_its_own_input_row_and_no_output_row(small):
    train("--objective=diffusion")
    rows = {name: len(tensor) for name, tensor in weights_of("diffusion-d2").items() if len(tensor) >= 512}
    assert rows == {"transformer.wte.weight": 576, "value_embeds.1.weight": 576, "lm_head.weight": 512}


def test_validation_is_repeatable_and_leaves_training_alone(small):
    train("--objective=diffusion", "--model-tag=quiet")
    run = tiny_run("--objective=diffusion", "--model-tag=watched", "--eval-every=1", "--sample-every=2")
    run.train()
    torch.testing.assert_close(weights_of("quiet"), weights_of("watched"), atol=0, rtol=0)
    assert run.stage.monitor.validate(4) == run.stage.monitor.validate(4) == metrics(small, "watched")[4]["val/bpb"]
    train("--objective=diffusion", "--model-tag=reseeded", "--seed=1")
    assert not torch.equal(weights_of("quiet")["lm_head.weight"], weights_of("reseeded")["lm_head.weight"])


@EACH_OBJECTIVE
def test_the_device_batch_does_not_change_a_step(small, name):
    for size in (2, 8):
        jolted_run(f"--objective={name}", f"--device-batch-size={size}", f"--model-tag=b{size}").train()
    torch.testing.assert_close(weights_of("b2"), weights_of("b8"), atol=1e-4, rtol=0)


def test_a_batch_that_does_not_divide_names_the_numbers_and_a_way_out():
    plan = make_plan(settings_of("--total-batch-size=512", "--device-batch-size=4", "--max-seq-len=256"), 512)
    with pytest.raises(
        UserError, match=r"512 tokens .* 4 x .* 256 x 1 .*total-batch-size=1024, or --device-batch-size=2"
    ):
        plan.micro_batches(1)
    with pytest.raises(UserError, match="or --device-batch-size=4"):
        make_plan(settings_of("--device-batch-size=6"), 32768).micro_batches(8)


@pytest.mark.parametrize("name", ["ar", "diffusion", "block"])
def test_a_plans_flops_are_the_sum_over_its_steps(name):
    plan = make_plan(settings_of("--depth=12", f"--objective={name}", "--recipe=best", "--short-share=0"), 32768)
    row = row_flops(plan.settings, plan.config, plan.recipe)
    ar_rows = [plan.ar_rows(step) for step in range(plan.steps)]
    assert plan.flops == sum(n * row.ar + (plan.rows - n) * row.own for n in ar_rows)


def test_flops_count_windows_that_look_both_ways():
    ar = make_plan(settings_of("--depth=12"), 32768)
    diffusion = make_plan(settings_of("--depth=12", "--objective=diffusion", "--short-share=0"), 32768)
    assert (diffusion.flops - ar.flops) / ar.tokens == 12 * 768 * 9 * 512  # nine short layers see 512 more keys
    assert (diffusion.steps, diffusion.batch_size) == (ar.steps, ar.batch_size)


@EACH_OBJECTIVE
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_fp32(small, monkeypatch, name, dtype):
    flags = [f"--objective={name}", "--num-iterations=8", "--unembedding-lr=0.2"]
    train(*flags, "--model-tag=full")
    monkeypatch.setenv("NANOCHAT_DTYPE", dtype)
    train(*flags, "--model-tag=half")
    full, half = ([line["train/loss_step"] for line in metrics(small, tag)[:-1]] for tag in ("full", "half"))
    assert half == approx(full, rel=0.02)
    stored = {key for key, tensor in weights_of("half").items() if tensor.dtype != torch.float32}
    assert stored == ({"transformer.wte.weight", "value_embeds.1.weight"} if dtype == "bfloat16" else set())


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale():
    half = Runtime(dtype=torch.float16)
    model = random_model("ar", runtime=half)
    scale = LossScale(half)
    optimizer = Optimizer(model.network, RATES, half)

    def weights_and_moments():
        return [tensor.clone() for bucket in optimizer.buckets for tensor in (*bucket.params, *bucket.state.values())]

    def step(value):
        scale.value.fill_(value)
        before = weights_and_moments()
        result = StepResult(*one_step(model, optimizer, scale, ROWS, SCHEDULE, 0).tolist())
        unchanged = all(map(torch.equal, before, weights_and_moments()))
        return result.found_inf, unchanged, scale.value.item(), optimizer.steps_taken.item()

    assert step(2.0**40) == (1, True, 2.0**39, 0)
    assert step(256) == (0, False, 256, 1)
    assert step(2.0**40) == (1, True, 2.0**39, 1)
    scale.growth_tracker.fill_(1999)
    assert step(256) == (0, False, 512, 2)


def test_polar_express_brings_singular_values_near_1():
    values = torch.logspace(-3, 0, 1000, dtype=torch.float64)
    for a, b, c in updates.POLAR_EXPRESS_COEFFICIENTS:
        values = a * values + b * values**3 + c * values**5
    assert (values - 1).abs().max() < 0.15


def test_a_loss_that_is_not_finite_stops_the_run_unsaved(small):
    run = tiny_run()
    run.model.network.smear_lambda.data.fill_(math.nan)
    with pytest.raises(UserError, match="not finite at step 0"):
        run.train()
    assert checkpoint.saved_steps(run.folder) == []


@EACH_OBJECTIVE
def test_a_step_never_reads_from_the_device(name):
    """A meta tensor has no values, so any .item(), `if tensor` or shape that depends on data would raise."""
    meta = Runtime(torch.device("meta"), torch.float16)
    model = random_model(name, runtime=meta)
    optimizer = Optimizer(model.network, RATES, meta)
    result = one_step(model, optimizer, LossScale(meta), ROWS, SCHEDULE, 0)
    assert result.is_meta and result.shape == (6,)


@EACH_OBJECTIVE
def test_training_compiles_whole_and_once(name):
    graphs = []
    torch.compiler.reset()
    model = random_model(name)
    model.network.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    optimizer = Optimizer(model.network, RATES, CPU)
    for step in range(3):
        one_step(model, optimizer, LossScale(CPU), ROWS, SCHEDULE, step)
    # The layers, and the output layer with its loss. A draft head has one more loss, with its teacher.
    assert len(graphs) == (3 if name == "block" else 2)


def test_the_compiled_optimizer_compiles_once_a_shape_for_any_schedule(monkeypatch):
    graphs = []
    real_compile = torch.compile
    torch.compiler.reset()

    def counting(function, **options):
        return real_compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph, **options)

    monkeypatch.setattr(torch, "compile", counting)
    model = random_model("diffusion", vocab_size=64, kv_heads=1)
    counts = []
    optimizer = Optimizer(model.network, RATES, CPU, compiled=True)
    for step in range(3):
        one_step(model, optimizer, LossScale(CPU), ROWS, Schedule(1 / (step + 1), 0.9, step), 0)
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[2]


def test_without_a_compiler_everything_runs_uncompiled(small, tmp_path):
    script = (
        "import sys, nanochat.train.loop as l, scripts.base_train as b; l.COMPILE_ON_CPU_FROM = 0; b.main(sys.argv[1:])"
    )
    done = python("-c", script, *TINY, env={"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})
    assert "The model and the optimizer run uncompiled" in done.stdout and catalog.find().step == 4


def test_no_compile_is_obeyed(small, monkeypatch, capsys):
    monkeypatch.setattr(loop, "COMPILE_ON_CPU_FROM", 0)
    monkeypatch.setattr(torch, "compile", None)
    train("--no-compile")
    assert "torch.compile does not work" not in capsys.readouterr().out and catalog.find().step == 4


def test_a_kernel_that_cannot_run_is_found_and_replaced(monkeypatch):
    # A real failure: FlexAttention imports on a CPU, but has no backward pass there.
    model = random_model("diffusion", seq_len=256, pattern="S")
    network = model.network
    said = []
    monkeypatch.setattr(backends, "FLEX_DEVICES", ("cpu",))
    monkeypatch.setattr(speedups, "try_compiler", lambda device: None)
    monkeypatch.setattr(network, "compile", lambda **options: None)
    speedups.accelerate(network, False, True, said.append)
    assert not network.sparse_masks and "FlexAttention failed its trial" in said[0] and "dense mask" in said[0]
    assert model.loss(model.objective.training_batch(ROWS, Noise(0, 0, 0, 4))).isfinite()


def test_the_default_windows_give_no_warning(small, capsys):
    train("--max-seq-len=256", "--device-batch-size=1")
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("causal", [True, False])
def test_sparse_and_dense_windows_agree(causal):
    network = random_model("ar", seq_len=512, pattern="S").network
    network.sparse_masks = True
    sparse, dense = (network.attention_metadata(512, causal, training=choice).masks[0] for choice in (True, False))
    assert torch.equal(create_mask(sparse.mask_mod, 1, 1, 512, 512, device="cpu")[0, 0], dense)
    assert torch.equal(sparse.to_dense()[0, 0].bool(), dense.view(4, 128, 4, 128).any(3).any(1))  # the blocks it visits
    q, k, v = torch.randn(3, 1, 512, 2, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(attend(q, k, v, sparse, causal), attend(q, k, v, dense, causal))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_emulated_fp8_trains_the_same_parameters(small, recipe):
    pytest.importorskip("torchao", reason="needs the fp8 extra")
    run = tiny_run("--aspect-ratio=64", runtime=Runtime(dtype=torch.bfloat16))
    lm_head = run.model.network.lm_head.weight
    batch = run.stage.step_data(0).micro_batches[0]
    twin = LanguageModel(speedups.fp8_twin(run.model.network, recipe, compiled=False), run.model.objective)
    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            dtypes.add(getattr(result, "dtype", None))
            return result

    run.model.loss(batch).backward()
    exact = lm_head.grad
    lm_head.grad = None
    with Watch():
        twin.loss(batch).backward()
    assert torch.float8_e4m3fn in dtypes
    assert 0 < (lm_head.grad - exact).norm() < 0.1 * exact.norm()


def test_devices_are_chosen_in_order(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [runtime.choose_device_type("", ranks) for ranks in (1, 2)] == ["mps", "cpu"]
    with pytest.raises(UserError, match="Use --device-type=mps"):
        runtime.choose_device_type("cuda", 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert runtime.choose_device_type("", 1) == "cuda"


def test_gpus_with_an_unusable_driver_are_not_passed_over_in_silence(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    with pytest.raises(UserError, match="Update the driver"):
        runtime.choose_device_type("", 8)
    assert runtime.choose_device_type("cpu", 8) == "cpu"


def test_running_out_of_memory_names_the_flag():
    with pytest.raises(UserError, match="--device-batch-size"), runtime.start_runtime():
        raise torch.OutOfMemoryError


@pytest.mark.parametrize("fault", [None, "ignores windows", "raises"])
def test_flash_attention_3_is_used_only_if_it_agrees_with_sdpa(monkeypatch, fault):
    def stand_in(q, k, v, softmax_scale, causal, window_size):
        if fault == "raises":
            raise RuntimeError("no kernel image")
        left, right = (len(q[0]) if size < 0 or fault else size for size in window_size)
        return attend(q, k, v, torch.ones(len(q[0]), len(q[0])).triu(-left).tril(0 if causal else right).bool(), False)

    monkeypatch.setattr(backends, "wants_flash3", lambda device, dtype: True)
    monkeypatch.setattr(backends, "load_flash3", lambda: stand_in)
    model = random_model("diffusion", seq_len=256, pattern="S")
    said = []
    speedups.accelerate(model.network, False, False, said.append)
    assert ("Attention: FlashAttention 3" in said[0]) == (not fault) == bool(model.network.flash3)
    assert ("failed its trial" in said[0]) == bool(fault)


@pytest.mark.parametrize("scored", [0, 1, 16, 17, 64])
def test_the_output_layer_skips_what_is_not_scored_and_drops_nothing(scored):
    model = random_model("ar")
    network = model.network
    rng = torch.Generator().manual_seed(scored)
    batch = model.objective.training_batch(ROWS, None)
    weights = (torch.randperm(64, generator=rng) < scored).view(4, 16) * (0.5 + torch.rand(4, 16, generator=rng))
    logits = network.logits(network.hidden(batch.inputs, network.attention_metadata(16, causal=True)))
    plain = weights * torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch.targets, reduction="none")
    wanted = torch.autograd.grad(plain.sum() / 4, list(network.parameters()))
    with torch.no_grad():
        torch.testing.assert_close(token_losses(model, batch._replace(weights=weights)), plain)

    sizes = []
    network.lm_head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    loss = model.loss(batch._replace(weights=weights))
    (loss / 4).backward()
    torch.testing.assert_close(loss, plain.sum())
    torch.testing.assert_close([p.grad for p in network.parameters()], list(wanted), atol=1e-4, rtol=1e-4)
    assert sizes == [16] * max(1, math.ceil(scored / 16))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_new_sparse_mask_at_every_step_compiles_nothing_new():
    graphs = []
    torch.compiler.reset()
    model = random_model("block", block_size=4)

    @torch.no_grad()
    def loss_at(step):
        return model.loss(model.objective.training_batch(ROWS, Noise(0, step, 0, 4)))

    dense = [loss_at(step) for step in range(4)]
    model.network.sparse_masks = True
    model.network.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True, dynamic=False)
    sparse = [loss_at(step) for step in range(4)]
    torch.testing.assert_close(sparse, dense)
    assert len(graphs) == 3  # the layers, and the output layer's two losses


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs torch's oneDNN")
@pytest.mark.parametrize(("inputs", "outputs"), [(24, 40), (40, 24), (12, 1)])
def test_onednn_gives_the_product_and_its_gradients(monkeypatch, inputs, outputs):
    monkeypatch.setattr(matmul, "HAS_ONEDNN", True)
    monkeypatch.setattr(matmul, "SMALLEST", 0)
    rng = torch.Generator().manual_seed(0)
    wide, weight, grad = (
        torch.randn(shape, generator=rng) for shape in ((3, 7, 50), (outputs, inputs), (3, 7, outputs))
    )
    leaves = wide.requires_grad_(), weight.requires_grad_()
    results = []
    for linear in (
        matmul.linear,
        torch.compile(matmul.linear, backend="aot_eager", fullgraph=True),
        torch.nn.functional.linear,
    ):
        y = linear(wide[..., :inputs], weight)  # a slice, as the gates take
        results.append((y, *torch.autograd.grad(y, leaves, grad)))
    assert "onednn" in matmul.linear(wide[..., :inputs], weight).grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(results[:2], [results[2]] * 2)
