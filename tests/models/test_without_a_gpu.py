"""What can be shown of the GPU path without one. A fake CUDA tensor has a device and a shape, but no values: an
operation that mixes devices, waits for a value, or has a shape that depends on one, raises."""

import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from baton.kernels.quantisation import STORED, quantise, quantised_linear
from baton.models.bagel.ar.layers import Routing
from baton.models.checkpoint import Checkpoint
from baton.models.family import DrawRequest, Turn
from baton.models.nn.forecast import Forecaster
from baton.models.nn.linear import projections
from baton.models.nn.network import Block, tune
from baton.models.nn.vae_strips import decode_in_strips
from baton.models.painter import Context
from baton.models.registry import families, open_family
from baton.models.size import SizeWish
from baton.models.vocoder import Stream
from baton.stages.diffusion.warm_up import warm_up
from tests.support.meta import Watch, engine_model, stage_spec
from tests.support.servers import BAGEL, MAMMOTH, VOXTRAL

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
MINIATURES = {"bagel": BAGEL, "mammoth": MAMMOTH, "voxtral": VOXTRAL}
one_graph = partial(torch.compile, backend="eager", fullgraph=True)


class FakeGpu(TorchFunctionMode):
    """Whatever is made on the GPU or sent there is fake. The host's tensors stay real."""

    def __init__(self):
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, function, types, arguments=(), options=None):
        leaves = tree_leaves([arguments, options])
        with (
            self._fake
            if any(isinstance(one, FakeTensor) or (isinstance(one, torch.device) and one == CUDA) for one in leaves)
            else nullcontext()
        ):
            return function(*arguments, **options or {})


@contextmanager
def fake_gpu():
    with pytest.MonkeyPatch.context() as patch, FakeGpu(), torch.no_grad():
        patch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        yield


def with_plain_products(model):
    """vLLM chooses a CPU's kernel only once there are weights."""
    for layer in model.modules():
        layer.cpu_linear = torch.nn.functional.linear
    return model


def on_gpu(module):
    for part in module.modules():
        for store in (part._parameters, part._buffers):
            store.update(
                {
                    name: torch.empty(one.shape, dtype=one.dtype, device=CUDA)
                    for name, one in store.items()
                    if one is not None
                }
            )
    return module


def outline(checkpoint, dtype, quantization=None):
    family = open_family(checkpoint)
    network = resolve_name(family.painter or family.vocoder).outline(checkpoint)
    return network.allocate(torch.device("meta"), dtype, quantization)


def canvases(painter, checkpoint, like, *wishes):
    """With contexts in two runs."""
    for wish in wishes:
        plan = open_family(checkpoint).plan_drawing(
            DrawRequest([Turn("user", ["a fox"])], wish, [0], {"negative_prompt": "dull"})
        )
        [prompts] = plan.contexts([[0] * generation.max_tokens for generation in plan.generations])
        layers, *row = painter.row_shape
        rows = [like.new_ones(layers, len(prompt), *row) for prompt in prompts]
        yield painter.start(plan.settings, [Context(one.chunk(2, 1), 3) for one in rows], plan.size, 0)


@pytest.mark.parametrize(
    ("dtype", "quantization", "kernels"),
    [
        (torch.bfloat16, None, {"_flash_attention_forward"}),
        (torch.bfloat16, "fp8", {"_flash_attention_forward", "_scaled_mm"}),
        (torch.bfloat16, "int8", {"_flash_attention_forward", "_int_mm"}),
        (torch.float32, None, {"_scaled_dot_product_efficient_attention"}),
    ],
    ids=["bfloat16", "fp8", "int8", "float32"],
)
@pytest.mark.parametrize("name", ["bagel", "mammoth"])
def test_a_painter_runs_on_a_fake_gpu_at_the_published_sizes(published, name, dtype, quantization, kernels):
    painter = outline(published[name], dtype, quantization)
    with fake_gpu():
        for projection in projections(on_gpu(painter)):
            projection.pack_weight()
        like = torch.empty(0, dtype=dtype, device=CUDA)
        jobs = list(canvases(painter, published[name], like, SizeWish(), SizeWish(512, 256)))
        jobs[1].forecaster = Forecaster(frozenset({2}))
        jobs[1].advance([torch.empty_like(jobs[1].latent).flatten(0, 1)] * jobs[1].branches)
        with Watch() as watch:
            painter.step(jobs)
        assert kernels <= watch.operations
        assert bool(watch.rows(2 * (18944 if name == "bagel" else 10240))) != bool(
            quantization
        )  # as a product in 16 bits
        assert [job.step for job in jobs] == [1, 3]
        if dtype == torch.float32:
            assert painter.decode(jobs[0].latent).shape == (1024, 1024, 3)
            assert decode_in_strips(painter.vae.decoder, like.new_empty(1, 16, 8, 4)).shape == (1, 3, 64, 32)


def test_a_step_does_not_copy_the_context():
    painter = resolve_name(open_family(Checkpoint(BAGEL)).painter).load(Checkpoint(BAGEL), CPU, torch.float32)
    plan = open_family(Checkpoint(BAGEL)).plan_drawing(DrawRequest([Turn("user", ["a"])], SizeWish(16, 16), [0], {}))
    layers, *row = painter.row_shape
    context = Context((torch.zeros(layers, 9000, *row),), 0)
    canvas = painter.start(plan.settings, [context] * 3, plan.size, 0)
    with Watch() as watch:
        painter.step([canvas])
    assert 0 < watch.largest_new < 9000


@pytest.mark.parametrize("name", ["bagel", "mammoth"])
def test_a_painters_step_is_one_graph_and_its_blocks_compile_once_for_all_sizes(name):
    checkpoint = Checkpoint(MINIATURES[name])
    family, graphs = open_family(checkpoint), []
    painter = resolve_name(family.painter).load(checkpoint, CPU, torch.float32)
    jobs = partial(canvases, painter, checkpoint, torch.empty(0), SizeWish(64, 48), SizeWish(80, 32), SizeWish(32, 32))
    with torch.inference_mode(), pytest.MonkeyPatch.context() as patch:
        eager, traced = list(jobs()), list(jobs())
        painter.step(eager)
        one_graph(painter.step)(traced[:2])
        patch.setattr(torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph))
        tune(painter, compiles=True)
        warm_up(painter, family, CPU, torch.float32)
        warm, compiled = len(graphs), list(jobs())
        painter.step(compiled)
    assert 2 <= warm == len(graphs) <= 8 < 4 * sum(isinstance(module, Block) for module in painter.modules())
    for ours, expected in (*zip(traced[:2], eager[:2], strict=True), *zip(compiled, eager, strict=True)):
        torch.testing.assert_close(ours.latent, expected.latent, atol=1e-4, rtol=0)


def test_the_codec_runs_on_a_fake_gpu_and_is_one_graph(published):
    vocoder = outline(published["voxtral"], torch.float32)
    with fake_gpu():
        on_gpu(vocoder).prepare()
        streams = [Stream(), Stream()]
        for _ in range(2):
            sounds = vocoder.decode(streams, [torch.full((frames, 37), 2) for frames in (1, 16)])
    assert [len(sound) for sound in sounds] == [1920, 16 * 1920]
    vocoder, chunks = type(vocoder).load(Checkpoint(VOXTRAL), CPU, torch.float32), [torch.full((3, 37), 5)]
    torch.testing.assert_close(one_graph(vocoder.decode)([Stream()], chunks), vocoder.decode([Stream()], chunks))


def decode_step(model, width, device):
    ids, embedded = (
        torch.zeros(5, dtype=torch.int32, device=device),
        torch.empty(5, width, dtype=torch.bfloat16, device=device),
    )
    positions = torch.zeros(*[3] * hasattr(model, "get_mrope_input_positions"), 5, dtype=torch.int64, device=device)
    return ids, positions, embedded


@pytest.mark.parametrize(("name", "width"), [("bagel", 3584), ("mammoth", 3584), ("voxtral", 3072)])
def test_an_engines_step_runs_on_a_fake_gpu_at_the_published_sizes(published, name, width):
    with engine_model(published[name]) as model, torch.device("cpu"):
        with_plain_products(model).to(torch.bfloat16)
        with fake_gpu(), set_forward_context(None, get_current_vllm_config()):
            hidden = on_gpu(model)(*(inputs := decode_step(model, width, CUDA)))
            assert (hidden.shape, hidden.device) == ((5, width), CUDA)
            if name == "bagel":
                routing = Routing(*(torch.arange(rows, device=CUDA) for rows in (2, 3, 5)))
                assert model(*inputs, routing=routing).shape == (5, width)
            if name == "voxtral":
                assert model.solver(hidden, *(torch.empty(5, size, device=CUDA) for size in (36, 1))).shape == (5, 37)


@pytest.mark.parametrize(("name", "width"), [("bagel", 128), ("mammoth", 64), ("voxtral", 96)])
def test_an_engines_step_is_one_graph(name, width):
    with engine_model(Checkpoint(MINIATURES[name])) as model, torch.no_grad():
        with_plain_products(model).to("meta", torch.bfloat16)
        with set_forward_context(None, get_current_vllm_config()):
            assert one_graph(model)(*decode_step(model, width, "meta")).shape == (5, width)


def size_of(network):
    return sum(tensor.nbytes for tensor in network.state_dict().values())


@pytest.mark.parametrize("name", ["bagel", "mammoth"])
def test_8_bits_take_45_percent_off_the_weights_of_each_stage_and_the_plan_counts_them_right(published, name):
    def sizes(quantization):
        with set_default_torch_dtype(torch.bfloat16), engine_model(published[name], quantization=quantization) as model:
            held = {"ar": size_of(model), "diffusion": size_of(outline(published[name], torch.bfloat16, quantization))}
        for stage, size in held.items():
            spec = stage_spec(published[name].folder, stage, quantization)
            assert spec.kind.memory(spec, spec.open_family()).weight_bytes() == pytest.approx(size, abs=1 << 20)
        return held

    large = sizes(None)
    for small in map(sizes, ("fp8", "int8")):
        assert all(small[stage] <= 0.55 * large[stage] for stage in large), (large, small)


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_an_engines_step_in_8_bits_runs_on_a_fake_gpu(published, quantization):
    with engine_model(published["bagel"], quantization=quantization) as model, torch.device("cpu"):
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16() if parameter.ndim == 1 else parameter.data
        with fake_gpu(), set_forward_context(None, get_current_vllm_config()), Watch() as watch:
            assert on_gpu(model)(*decode_step(model, 3584, CUDA)).shape == (5, 3584)
    assert ("_int_mm" if quantization == "int8" else "_scaled_mm") in watch.operations
    assert "mm" not in watch.operations


@pytest.mark.parametrize("quantization", ["fp8", "int8"])
def test_a_product_in_8_bits_compiles_once_for_any_number_of_rows(quantization):
    graphs, weight = [], quantise(torch.randn(44, 60), STORED[quantization])
    compiled = torch.compile(
        quantised_linear, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=True
    )
    for rows in (torch.randn(5, 60), torch.randn(999, 60)):
        torch.testing.assert_close(compiled(rows, *weight), quantised_linear(rows, *weight))
    assert len(graphs) == 1


def test_the_benchmarks_of_a_second_stage_need_neither_vllm_nor_ray():
    modules = ", ".join(path.partition(":")[0] for family in families() for path in family.workloads.whole.values())
    blocked = "import sys; sys.modules.update(vllm=None, ray=None, nixl=None); import baton.cli, baton.bench.report"
    subprocess.run([sys.executable, "-c", f"{blocked}, {modules}"], check=True)


def test_bagels_spans_are_right_under_vllms_triton_attention():
    subprocess.run([sys.executable, "-m", "tests.models.bagel.under_triton"], cwd=Path(__file__).parents[2], check=True)
