"""Which layers of a model get a LoRA adapter."""

from typing import Any

from torch import nn

from repairgym.actors.learner.config import LoraConfig

ADAPTER = "default"
"""The adapter's name in peft."""


def add_adapter(network: Any, config: LoraConfig) -> Any:
    """Adds the adapter and freezes all other weights. Raises ValueError if a module name matches no layer."""
    import peft

    modules: Any = list(config.modules or ()) or "all-linear"
    if not config.modules and any("experts" in name for name, _ in network.named_parameters()):
        modules = list(linear_layers(network))  # For some models, peft would add the routers and all the experts.
    adapter = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=modules)
    return peft.get_peft_model(network, adapter, ADAPTER, autocast_adapter_dtype=False).get_base_model()


def linear_layers(network: Any) -> dict[str, nn.Linear]:
    """The linear layers by name, except the output head. Routers and stacked experts are not `nn.Linear`."""
    head = network.get_output_embeddings()
    return {name: layer for name, layer in network.named_modules() if type(layer) is nn.Linear and layer is not head}
