"""Speaks a sentence with a Piper voice whose decoder runs on our layers, and saves it.

    python examples/piper_voice.py [--output out/piper_voice.wav] [--voice FILE.onnx] [--rounds 15]

It needs onnx, onnxruntime and huggingface_hub, and downloads en_US-ljspeech-medium (64 MB) from
rhasspy/piper-voices. ONNX Runtime turns the phonemes into latent frames. The decoder, which turns
those into sound, is rebuilt from the file's weights and frozen. It is then checked against ONNX
Runtime's, and timed beside that and stock PyTorch's.
"""

import argparse
import copy
import json
import statistics
import time
import wave
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from onnx.utils import Extractor
from torch import Tensor, nn

import torch_pad_ext as tpe

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "The quick brown fox jumps over the lazy dog, and runs home before dark."
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɒks dʒˈʌmps ˌəʊvə ðə lˈeɪzi dˈɒɡ, and ɹˈʌnz hˈəʊm bɪfˌɔː dˈɑːk."  # noqa: RUF001
# Idle threads of either runtime spin for a while, which would slow the next contender.
REST_SECONDS = 0.2


def layer_of(node: onnx.NodeProto, weights: dict[str, Tensor]) -> nn.Module:
    """Our layer for a Conv or ConvTranspose node."""
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    weight, *bias = (weights[name] for name in node.input[1:])
    plain = node.op_type == "Conv"
    layer = (tpe.Conv1d if plain else tpe.ConvTranspose1d)(
        *(weight.shape[1::-1] if plain else weight.shape[:2]),
        kernel_size=given["kernel_shape"],
        stride=given["strides"],
        padding=[given["pads"]],
        dilation=given["dilations"],
        bias=bool(bias),
    )
    layer.load_state_dict(dict(zip(("weight", "bias"), (weight, *bias), strict=False)))
    return layer


class Stage(nn.Module):
    """Upsamples, and then averages several residual blocks."""

    def __init__(self, up: nn.Module) -> None:
        super().__init__()
        self.up, self.blocks = up, nn.ModuleList()

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(F.leaky_relu(x, 0.1))
        active, total = F.leaky_relu(x, 0.1), None
        for first, second in self.blocks:
            h = first(active).add_(x)
            h = second(F.leaky_relu(h, 0.1)).add_(h)
            total = h if total is None else total.add_(h)
        return total.div_(len(self.blocks))


def rebuilt_decoder(graph: onnx.GraphProto) -> nn.Sequential:
    """The HiFi-GAN generator of Piper's medium voices, whose blocks have two layers each."""
    weights = {
        each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in graph.initializer
    }
    first, *middle, last = (
        layer_of(n, weights) for n in graph.node if n.op_type.startswith("Conv")
    )
    stages, layers = [], iter(middle)
    for layer in layers:
        if layer.transposed:
            stages.append(Stage(layer))
        else:
            stages[-1].blocks.append(nn.ModuleList([layer, next(layers)]))
    return nn.Sequential(first, *stages, nn.LeakyReLU(0.01), last, nn.Tanh()).eval()


def split(voice: Path) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The part of the voice before its decoder, and the decoder."""
    model = onnx.load(voice)
    nodes = [node for node in model.graph.node if node.name.startswith("/dec/")]
    latent, sound = nodes[0].input[0], nodes[-1].output[0]
    for name in (latent, sound):
        info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3)
        model.graph.value_info.append(info)
    inputs = [each.name for each in model.graph.input]
    cut = Extractor(model).extract_model
    return cut(inputs, [latent]), cut([latent], [sound])


def runner(model: onnx.ModelProto) -> Callable[..., Tensor]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_inputs()]

    def run(*inputs: Tensor) -> Tensor:
        feed = dict(zip(names, (each.numpy() for each in inputs), strict=True))
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def text_inputs(config: dict) -> tuple[Tensor, Tensor, Tensor]:
    """Piper marks the start with ^ and the end with $, and puts _ between symbols."""
    ids = [i for symbol in "_".join(f"^{PHONEMES}$") for i in config["phoneme_id_map"][symbol]]
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    return torch.tensor([ids]), torch.tensor([len(ids)]), torch.tensor(scales)


def median_seconds(decoders: dict[str, Callable], latent: Tensor, rounds: int) -> dict[str, float]:
    """The decoders take turns. After its rest, each runs once to warm up and once on the clock."""
    times = {name: [] for name in decoders}
    for _ in range(rounds):
        for name, decode in decoders.items():
            time.sleep(REST_SECONDS)
            decode(latent)
            start = time.perf_counter()
            decode(latent)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def downloaded_voice() -> Path:
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    return Path(hf_hub_download("rhasspy/piper-voices", VOICE))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("out/piper_voice.wav"))
    parser.add_argument("--voice", type=Path, help="a medium voice, with its .onnx.json beside it")
    parser.add_argument("--rounds", type=int, default=15, help="timed turns for each decoder")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")

    voice = options.voice or downloaded_voice()
    config = json.loads(Path(f"{voice}.json").read_text(encoding="utf-8"))
    front, back = split(voice)
    onnxruntime.set_seed(0)  # The front part draws noise.
    latent = runner(front)(*text_inputs(config))

    decoder = rebuilt_decoder(back.graph)
    decoders = {
        "ours, frozen": tpe.freeze(decoder),
        "stock": tpe.revert(copy.deepcopy(decoder)),
        "ONNX Runtime": runner(back),
    }
    ours, stock, expected = (decode(latent) for decode in decoders.values())
    torch.testing.assert_close((ours, stock), (expected, expected), rtol=0, atol=1e-4)

    rate = config["audio"]["sample_rate"]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(options.output), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((ours * 32767).short().numpy().tobytes())
    print(f'"{SENTENCE}"\n{ours.numel() / rate:.1f} s of speech; saved {options.output}')
    print(f"within {(ours - expected).abs().max():.1e} of ONNX Runtime's samples")

    print(f"the decoder alone, on {torch.get_num_threads()} threads:")
    seconds = median_seconds(decoders, latent, options.rounds)
    for name, each in seconds.items():
        print(f"  {name:<13}{each * 1e3:7.1f} ms {each / seconds['ours, frozen']:5.2f}x")


if __name__ == "__main__":
    main()
