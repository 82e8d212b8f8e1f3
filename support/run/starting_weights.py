"""Puts the weights that a run started from back into its model. They need no save."""

from torch import Tensor

from support.lm.devices import CPU
from support.lm.hub import model_folder
from support.lm.models import Model, load_model
from support.lm.scalar_head import describes_scalar_head
from support.lm.templates import Template
from support.run.processes import Processes
from support.run.save_tensors import open_unmapped


class StartingWeights:
    """Make it before the first step. Adapters are small and in no file, so it keeps a copy."""

    def __init__(self, model: Model, template: Template, processes: Processes) -> None:
        self._template, self._processes = template, processes
        weights = model.named_parameters() if processes.settings.lora_rank else ()
        self._adapters = {n: w.detach().to("cpu", copy=True) for n, w in weights if w.requires_grad}

    def put_back(self) -> None:
        model, name = self._processes.model, self._processes.settings.model
        weights = {key: w.detach() for key, w in self._processes.trained_weights.items()}
        if self._adapters:
            for key, weight in weights.items():
                weight.copy_(self._adapters[key])
        elif self._template.new_ids or not _copied_from_file(name, weights):
            # Loading has changed or renamed what the file holds, so only loading can do it again.
            scores = describes_scalar_head(model.config)
            start = load_model(name, self._template, CPU, quiet=True, scalar_head=scores)
            loaded = {_short(key): weight for key, weight in start.state_dict().items()}
            for key, weight in weights.items():
                weight.copy_(loaded[_short(key)])


def _copied_from_file(name: str, weights: dict[str, Tensor]) -> bool:
    """A tensor at a time, if the model is one file that has each under its name and shape."""
    path = model_folder(name, weights=True) / "model.safetensors"
    if not path.is_file():
        return False
    with open_unmapped(path) as file:
        stored = {_short(key): key for key in file.offset_keys()}
        for key, weight in weights.items():
            found = stored.get(_short(key))
            if not found or file.get_slice(found).get_shape() != list(weight.shape):
                return False
            weight.copy_(file.get_tensor(found))
    return True


def _short(key: str) -> str:
    """GPT-2's own file has no such prefix, and nor has gpt.py."""
    return key.removeprefix("transformer.")
