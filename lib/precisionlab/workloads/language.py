"""Language models from transformers: a pretrained one for quality, and a LLaMA-shaped one for speed."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from precisionlab.errors import InputError, needed

transformers = needed("transformers", "Install it with pip.")
hub = needed("huggingface_hub", "Install it with pip.")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class NoModelError(InputError):
    """The model is neither on this machine nor within its reach."""


def pretrained(name: str, device: torch.device) -> tuple[Any, Any]:
    """A causal model in float32, and its tokenizer, from a folder or the hub. No code of the model's own is run."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise InputError(f"The folder {name} has no config.json. Give one that save_pretrained wrote.")
    if not folder.is_dir():
        if folder.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise InputError(f"{name} is not a folder. Give one that save_pretrained wrote, or a name on the hub.")
        _check_within_reach(name)
    source = str(folder) if folder.is_dir() else name
    error: Exception | None = None
    for local in (True,) if folder.is_dir() else (True, False):
        options = {"local_files_only": local, "trust_remote_code": False}
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, **options)
            if tokenizer("some text").input_ids:  # without its files, a tokenizer is built empty
                return model.to(device).eval().requires_grad_(False), tokenizer
            error = ValueError("it has no tokenizer")
        except Exception as failure:  # each file format has errors of its own
            error = failure
    raise InputError(f"Cannot load {name} as a causal language model: {str(error).strip().splitlines()[0]}")


def _check_within_reach(name: str) -> None:
    """Ask once, because transformers would keep trying for half a minute on a host with no network."""
    try:
        if not isinstance(hub.try_to_load_from_cache(name, "config.json"), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)
    except Exception:  # the errors are those of whichever HTTP library this version uses
        raise NoModelError(f"{name} is not a folder, is not in the cache, and the hub did not supply it") from None


def largest_attention_score(model: Any, tokens: Tensor) -> float | None:
    """The largest |q·k| that enters a softmax, or None for a model that does not use torch's own attention."""
    largest: list[float] = []

    def look(query: Tensor, key: Tensor, *_: Any, scale: float | None = None, **__: Any) -> None:
        keys = key.repeat_interleave(query.shape[1] // key.shape[1], 1)  # heads may share their keys
        largest.append(float((query @ keys.mT).tril().abs().max()) * (scale or query.shape[-1] ** -0.5))

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function is F.scaled_dot_product_attention:
                look(*args, **kwargs or {})
            return function(*args, **kwargs or {})

    with Watch():
        model(tokens[None], use_cache=False)
    return max(largest, default=None)


def decoder(model: Any, prompt: Tensor, token: Tensor) -> Callable[[], Tensor]:
    """Read `prompt`, and return a function that gives the scores after one more `token`, as often as it is called."""
    cache = transformers.DynamicCache()
    given = {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}
    model(prompt, logits_to_keep=1, **given)

    def decode() -> Tensor:
        scores: Tensor = model(token, **given).logits
        cache.crop(-1)
        return scores

    return decode


def llama_parameters(width: int, layers: int) -> int:
    return layers * (4 * width**2 + 3 * width * _inner(width)) + 2 * _vocabulary(width) * width


def random_llama(width: int, layers: int, device: torch.device) -> Any:
    """In float32. A width of 4096 with 32 layers is the shape of LLaMA-2-7B."""
    sizes = {"hidden_size": width, "intermediate_size": _inner(width), "vocab_size": _vocabulary(width)}
    config: Any = transformers.LlamaConfig.from_dict(
        sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 128, "max_position_embeddings": 4096}
    )
    with device:
        return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def _inner(width: int) -> int:
    return width * 43 // 16


def _vocabulary(width: int) -> int:
    return width * 125 // 16
