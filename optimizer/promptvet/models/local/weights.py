"""Loads a Hugging Face chat model in the form that runs fastest on this processor."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging


class _Prepacked(torch.nn.Module):
    """A linear layer whose weights oneDNN lays out once, not on each call. That matters for short inputs.

    These operators are private. In bfloat16 the public ways, a plain `Linear` and `torch.utils.mkldnn`, take 1.2 to
    1.9 times as long. In float32 there is little between them.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), None)
        self.bias = linear.bias

    def forward(self, inputs: torch.Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def load(name: str) -> tuple[Any, Any]:
    """Returns the tokenizer and the model, downloading them on first use."""
    logging.disable_progress_bar()
    processor = torch.cpu.get_capabilities()
    # Emulated bfloat16 is several times slower than float32.
    dtype = torch.bfloat16 if processor.get("avx512_bf16") else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    if processor.get("avx2") and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        for path in [path for path, module in model.named_modules() if type(module) is torch.nn.Linear]:
            model.set_submodule(path, _Prepacked(model.get_submodule(path)))
    return tokenizer, model
